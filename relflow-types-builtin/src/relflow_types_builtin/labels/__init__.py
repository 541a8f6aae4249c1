"""Category, Cluster and Set: the datatypes with a vocabulary that grows."""

from relflow_types_builtin.labels.options import LabelRequest

__all__ = ["LabelRequest"]
