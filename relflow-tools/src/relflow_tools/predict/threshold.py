"""Predictions of yes or no, which are known by their shape, and the decision that a threshold makes of them."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data import nested_paths
from relflow_tools.models.outputs import chance_member


def check_threshold(threshold: float, ranked: str | None) -> None:
    if isinstance(threshold, bool | str) or not 0 <= threshold <= 1:
        raise rf.SchemaError(
            f"--threshold {threshold!r} is not a chance. Give a number from 0 to 1, such as 0.3 for 30%."
        )
    if ranked is not None:
        raise rf.SchemaError("--threshold decides for each record, and --ranked writes labels. Give only one of them.")


def with_decisions(tables: Iterator[pa.Table], schema: rf.Schema, threshold: float) -> Iterator[pa.Table]:
    """Each yes-or-no target gains the member `decision`: whether its chance is at least `threshold`."""
    for table in tables:
        records, decided = nested_paths.as_records(table), False
        for leaf in schema.targets:
            path = nested_paths.output_path(leaf)
            if member := _chance_at(records.type, path):
                records = nested_paths.rewritten(records, path, partial(_decided, leaf.address, member, threshold))
                decided = True
        if not decided:
            raise rf.SchemaError(
                f"--threshold needs a chance of yes, and the output has none for "
                f"{', '.join(leaf.address for leaf in schema.targets) or 'any target'}. For a target of labels, name "
                "the one that means yes as its option `positive`. A postprocess step must leave the target in place."
            )
        yield nested_paths.as_table(records)


def _chance_at(kind: pa.DataType, path: tuple[str | int | None, ...]) -> str | None:
    for key in path:
        if key is None and pa.types.is_list(kind):
            kind = kind.value_type
        elif pa.types.is_struct(kind) and key in kind.names:
            kind = kind[key].type
        else:
            return None
    return chance_member(kind) if pa.types.is_struct(kind) else None


def _decided(address: str, member: str, threshold: float, outputs: pa.StructArray) -> pa.StructArray:
    names, members = outputs.type.names, outputs.flatten()
    place = names.index(member)
    if "decision" in names:
        raise rf.SchemaError(f"{address} already has a member called decision. Leave out --threshold.")
    if members[place].null_count > outputs.null_count:
        raise rf.SchemaError(f"{address}: its {member} is null, so nothing can be decided. Check its positive label.")
    # In the chance's own precision, so that one which is written as 0.7 meets a threshold of 0.7.
    members.insert(place + 1, pc.greater_equal(members[place], pa.scalar(float(threshold), members[place].type)))
    names.insert(place + 1, "decision")
    return pa.StructArray.from_arrays(members, names, mask=outputs.is_null())
