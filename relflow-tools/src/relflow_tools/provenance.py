"""What a model remembers of the files that it was trained on, and the reading of later ones by it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import pyarrow as pa
import pydantic

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading import open_data
from relflow_tools.records_folder import testing_file
from relflow_tools.roles import Roles

Part = TypeVar("Part")


def remember(model: "rf.Model", roles: Roles | None, dialect: Dialect | None) -> None:
    """What this fit does not know stays as an earlier one left it."""
    if roles is not None:
        model.provenance["roles"] = roles.model_dump(mode="json")
    if dialect is not None:
        model.provenance["dialect"] = dataclasses.asdict(dialect)


def remembered_roles(model: "rf.Model") -> Roles | None:
    return _part(model, "roles", Roles)


def remembered_dialect(model: "rf.Model") -> Dialect | None:
    return _part(model, "dialect", Dialect)


def data_for(
    model: "rf.Model", data: Any, *, targets: bool, dialect: Dialect | None = None, also: Iterable[str] = ()
) -> Any:
    """`open_data`, in the model's types and dialect. `also` names targets that are read although `targets` is not."""
    read = {*model.input_schema(targets=targets).names, *also}
    types = pa.schema([column for column in model.input_schema(targets=True) if column.name in read])
    return open_data(testing_file(data), types=types, dialect=dialect, remembered=remembered_dialect(model))


def _part(model: "rf.Model", name: str, kind: type[Part]) -> Part | None:
    stored = model.provenance.get(name)
    try:
        return None if stored is None else pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise rf.ModelFileError(f"The model's provenance[{name!r}] is damaged ({problem}). Fit it again.") from None
