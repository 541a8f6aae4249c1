"""Names that DuckDB would take for one, and rename or confuse."""

from collections.abc import Iterable

import pyarrow as pa

import relflow as rf


def check_names(names: Iterable[str], place: object) -> None:
    """Refuses names that are the same but for letter case. `place` starts the message."""
    seen: dict[str, str] = {}
    for name in names:
        if name.lower() in seen:
            raise rf.DataError(
                f"{place} has the columns {seen[name.lower()]!r} and {name!r}, "
                "a duplicate name where letter case does not count. Rename one."
            )
        seen[name.lower()] = name


def check_members(datatype: pa.DataType, place: object) -> None:
    """`check_names`, at every depth."""
    members = [datatype.field(index) for index in range(datatype.num_fields)]
    check_names((member.name for member in members), place)
    for member in members:
        check_members(member.type, f"{place}, inside {member.name!r}," if pa.types.is_struct(datatype) else place)
