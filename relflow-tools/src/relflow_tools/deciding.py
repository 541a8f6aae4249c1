"""Predictions of yes or no, which are known by their shape."""

import pyarrow as pa


def chance_member(output: pa.StructType) -> str | None:
    """The member of a target's output that is the chance of yes. Beside a `value`, `probability` is that value's."""
    name = "positive_probability" if {"positive_probability", "value"} & set(output.names) else "probability"
    return name if name in output.names and pa.types.is_floating(output[name].type) else None
