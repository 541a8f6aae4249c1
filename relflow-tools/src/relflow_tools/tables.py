"""What users need of `relflow_data`."""

from relflow_data.dialect import Dialect
from relflow_data.opener import read_table

__all__ = ["Dialect", "read_table"]
