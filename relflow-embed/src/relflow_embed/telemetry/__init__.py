"""The metrics of a run, and their ways out: Prometheus, and observations in PostgreSQL."""

from relflow_embed.telemetry.catalogue import CATALOGUE
from relflow_embed.telemetry.session import Telemetry
from relflow_embed.telemetry.vector_statistics import geometry

__all__ = ["CATALOGUE", "Telemetry", "geometry"]
