"""What a model remembers of the files that it was trained on, and the reading of later ones by it."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pydantic
from numpy.typing import NDArray

import relflow as rf
from relflow_data.dialect import Dialect, StoredDialect
from relflow_data.reading import open_data, retyped
from relflow_data.records_folder import testing_file
from relflow_data.roles import Roles

if TYPE_CHECKING:
    from relflow_tools.models.exported import Exported

Part = TypeVar("Part")


def remember(model: "rf.Model", roles: Roles | None, dialect: Dialect | None) -> None:
    """What this fit does not know stays as an earlier one left it."""
    if roles is not None:
        model.provenance["roles"] = roles.model_dump(mode="json", exclude={"delays"})
    if dialect is not None:
        model.provenance["dialect"] = dataclasses.asdict(dialect)


def remembered_roles(model: "rf.Model | Exported") -> Roles | None:
    return _part(model, "roles", Roles)


def weight_column(model: "rf.Model", given: str | None) -> str | None:
    """The column of sample weights: the one that is given, or else the last fit's."""
    return given or _part(model, "sample_weight", str)


def remembered_dialect(model: "rf.Model") -> Dialect | None:
    return _part(model, "dialect", StoredDialect)


def data_for(
    model: "rf.Model",
    data: Any,
    *,
    targets: bool,
    dialect: Dialect | None = None,
    also: Iterable[str] = (),
    weight: str | None = None,
) -> Any:
    """`open_data`, in the model's types and dialect. `also` names targets that are read although `targets` is not."""
    read = {*model.input_schema(targets=targets).names, *also}
    types = pa.schema([column for column in model.input_schema(targets=True) if column.name in read])
    if not model.preprocess_names:
        # A column that training met no value in had its type by accident, as pandas has floats for NaN.
        valueless = {source_name(leaf) for leaf in model.schema.leaves if model.source_type(leaf.address) is None}
        types = pa.schema(retyped(pa.struct(types), dict.fromkeys(valueless, pa.null()))) if valueless else types
    if targets and (weight := weight_column(model, weight)) and weight not in types.names:
        types = types.append(pa.field(weight, pa.float64()))
    return open_data(testing_file(data), types=types, dialect=dialect, remembered=remembered_dialect(model))


def source_name(leaf: "rf.RequestBase") -> str:
    """The column that a leaf reads, as `--text` names it."""
    return "/".join(str(key) for node in (*reversed(leaf.ancestors[:-1]), leaf) for key in node.source_keys)


def _part(model: "rf.Model | Exported", name: str, kind: type[Part]) -> Part | None:
    stored = model.provenance.get(name)
    try:
        return None if stored is None else pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise rf.ModelFileError(f"The model's provenance[{name!r}] is damaged ({problem}). Fit it again.") from None


def weights_in(table: pa.Table, name: str) -> NDArray[np.float64]:
    try:
        weights: NDArray[np.float64] = table[name].cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise rf.DataError(f"The sample weights in {name!r} are not numbers ({error}). Cast them.") from error
    if not (valid := np.isfinite(weights) & (weights >= 0)).all():
        raise rf.DataError(
            f"A row has {table[name][int(valid.argmin())].as_py()!r} in {name!r}, but a sample weight is a finite "
            "number from 0 up. Fix it, or drop the row."
        )
    return weights
