"""What a target's output is, known by its shape: a chance of yes, or a ranking of labels."""

from typing import Any

import pyarrow as pa

import relflow as rf


def chance_member(output: pa.StructType) -> str | None:
    """The member of a target's output that is the chance of yes. Beside a `value`, `probability` is that value's."""
    name = "positive_probability" if {"positive_probability", "value"} & set(output.names) else "probability"
    return name if name in output.names and pa.types.is_floating(output[name].type) else None


def ranked_member(output: pa.StructType) -> str | None:
    """The member of a target's output that ranks labels."""
    for member in output:
        entry = member.type.value_type if pa.types.is_list(member.type) else pa.null()
        if pa.types.is_struct(entry) and {"value", "probability"} <= set(entry.names):
            return str(member.name)
    return None


def options_to_rank(leaf: rf.RequestBase, length: int) -> dict[str, Any] | None:
    """The options with which a target lists its `length` likeliest labels. None if its datatype has none."""
    option, filtering = leaf.option_for(rf.Role.ranking_length), leaf.option_for(rf.Role.ranking_filter)
    if option is None:
        return None
    return {option: length} if filtering is None else {option: length, filtering: None}
