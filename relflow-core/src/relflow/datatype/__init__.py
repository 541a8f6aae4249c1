"""The base classes that a datatype builds on."""

# `rf.datatype` is this function. Having it here keeps the folder from taking its name.
from relflow.plugins.registry import datatype

__all__ = ["datatype"]
