"""Scores an exported relflow model, without torch."""

from relflow_scoring.errors import DataError, DriftWarning, ModelFileError, ScoringError
from relflow_scoring.scorer import Scorer

__all__ = ["DataError", "DriftWarning", "ModelFileError", "Scorer", "ScoringError"]
