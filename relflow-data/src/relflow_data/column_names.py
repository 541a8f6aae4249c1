"""The names of columns: which are read, how a nested one is written, and which DuckDB would confuse."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping

import pyarrow as pa

import relflow as rf

#: Tells by a column's name, which for a nested one is as in orders/sku, that nothing will look at its values.
Unread = Callable[[str], bool]


class _Everything(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


EVERYTHING = _Everything()


def all_are_read(name: str) -> bool:
    return False


def leaf_types(datatype: pa.DataType, name: str = "") -> Iterator[tuple[str, pa.DataType]]:
    """The innermost types, each with its name for --text."""
    if pa.types.is_struct(datatype):
        for field in datatype:
            yield from leaf_types(field.type, f"{name}/{field.name}")
    elif pa.types.is_list(datatype):
        yield from leaf_types(datatype.value_type, name)
    else:
        yield name.removeprefix("/"), datatype


def retyped(datatype: pa.DataType, types: Mapping[str, pa.DataType], name: str = "") -> pa.DataType:
    """`datatype`, with other types at the places that `types` names as `leaf_types` does."""
    if name and name[1:] in types and not pa.types.is_list(datatype):
        return types[name[1:]]
    if pa.types.is_struct(datatype):
        return pa.struct([each.with_type(retyped(each.type, types, f"{name}/{each.name}")) for each in datatype])
    return pa.list_(retyped(datatype.value_type, types, name)) if pa.types.is_list(datatype) else datatype


def named_by(names: Collection[str]) -> Unread:
    """Tells whether a column is among those that --drop names, each by its name or its address."""
    return lambda column: not {column, f"/{column}", column.rpartition("/")[2]}.isdisjoint(names)


def is_text(datatype: pa.DataType) -> bool:
    if pa.types.is_dictionary(datatype):
        return is_text(datatype.value_type)
    return datatype in (pa.string(), pa.large_string(), pa.string_view())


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
