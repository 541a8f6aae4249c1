"""What a model remembers of the files that it was trained on, and the reading of later ones by it."""

import dataclasses
import logging
import os
from collections.abc import Container, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pydantic
from numpy.typing import NDArray

import relflow as rf
from relflow_data.column_names import is_text, leaf_types, retyped
from relflow_data.dialect import Dialect, StoredDialect
from relflow_data.file_kinds import located
from relflow_data.opener import SplitName, open_table
from relflow_data.roles import Roles
from relflow_data.source import Data, Source

Part = TypeVar("Part")


class Remembering(Protocol):
    """A model, saved or exported."""

    @property
    def provenance(self) -> dict[str, Any]: ...


def remember(model: Remembering, roles: Roles | None, dialect: Dialect | None) -> None:
    """What this fit does not know stays as an earlier one left it."""
    if roles is not None:
        model.provenance["roles"] = roles.model_dump(mode="json", exclude={"delays"})
    if dialect is not None:
        model.provenance["dialect"] = dataclasses.asdict(dialect)


def remembered_roles(model: Remembering) -> Roles | None:
    return _part(model, "roles", Roles)


def weight_column(model: Remembering, given: str | None) -> str | None:
    """The column of sample weights: the one that is given, or else the last fit's."""
    return given or _part(model, "sample_weight", str)


def remembered_dialect(model: Remembering) -> Dialect | None:
    return _part(model, "dialect", StoredDialect)


def data_for(
    model: "rf.Model",
    data: Data,
    *,
    targets: bool,
    dialect: Dialect | None = None,
    also: Iterable[str] = (),
    weight: str | None = None,
    split: SplitName = "test",
) -> Source:
    """`open_table`, in the model's types and dialect. `also` names targets that are read although `targets` is not."""
    if not isinstance(data, str | os.PathLike):
        return open_table(data)
    read = {*model.input_schema(targets=targets).names, *also}
    types = pa.schema([column for column in model.input_schema(targets=True) if column.name in read])
    if not model.preprocess_names:
        # A column that training met no value in had its type by accident, as pandas has floats for NaN.
        valueless = {source_name(leaf) for leaf in model.schema.leaves if model.source_type(leaf.address) is None}
        types = pa.schema(retyped(pa.struct(types), dict.fromkeys(valueless, pa.null()))) if valueless else types
    if targets and (weight := weight_column(model, weight)) and weight not in types.names:
        types = types.append(pa.field(weight, pa.float64()))
    return open_table(data, split=split, types=types, dialect=dialect, remembered=remembered_dialect(model))


def training_data_for(
    model: "rf.Model", data: Data, columns: Container[str], preprocessed: bool, dialect: Dialect | None = None
) -> Source:
    """`open_table`, with text where the model learned text, and a field's own type where it refuses the guess."""
    if not isinstance(data, str | os.PathLike):
        return open_table(data, columns)

    def unread(name: str) -> bool:
        return "/" not in name and name not in columns

    held: list[logging.LogRecord] = []
    options: dict[str, Any] = {"split": "train", "remembered": remembered_dialect(model), "unread": unread}
    notes = logging.getLogger("relflow.data.numbers")  # A second reading makes its notes untrue.
    notes.addFilter(held.append)  # type: ignore[arg-type]
    try:
        guessed = open_table(data, columns, dialect=dialect, **options)
    finally:
        notes.removeFilter(held.append)  # type: ignore[arg-type]
    if guessed.dialect is None:
        return guessed
    types = dict(leaf_types(pa.struct(guessed.schema)))
    learned = leaf_types(pa.struct(model.input_schema(targets=True)))
    text = [name for name, kind in learned if is_text(kind) and name in types and not is_text(types[name])]
    is_json = located(data)[1] in ("json", "jsonl")
    quoted: dict[str, pa.DataType] = {}
    # Steps may turn a column into anything, so the schema then says nothing about the file.
    for leaf in () if preprocessed else model.schema.leaves:
        name = source_name(leaf)
        if name in types and leaf.extension.accepts(pa.string()) and _refuses(model, leaf, types[name]):
            text.append(name)
        elif is_json and pa.types.is_temporal(types.get(name, pa.null())) and _takes_labels(model, leaf):
            text.append(name)  # It is in quotes, and only looks like a date.
        elif name in types and is_text(types[name]) and _refuses(model, leaf, types[name]):
            taken = [kind for kind in (pa.float64(), pa.bool_()) if not _refuses(model, leaf, kind)]
            quoted |= {name: taken[0]} if taken else {}
    if text or quoted:
        dialect = dataclasses.replace(dialect or Dialect(), text=(*(dialect.text if dialect else ()), *text))
        wanted = pa.schema(retyped(pa.struct(guessed.schema), quoted | dict.fromkeys(text, pa.string())))
        return open_table(data, columns, types=wanted if quoted else None, dialect=dialect, **options)
    for record in held:
        notes.handle(record)
    return guessed


def _refuses(model: "rf.Model", leaf: "rf.RequestBase", guessed: pa.DataType) -> bool:
    """A datatype may take floats only if they are whole, and a column of a text file is floats only if some are not."""
    if not leaf.extension.accepts(guessed):
        return True
    return pa.types.is_floating(guessed) and _refuses_value(model, leaf, 0.5)


def _takes_labels(model: "rf.Model", leaf: "rf.RequestBase") -> bool:
    """Whether a field that has learned nothing yet takes any text, and not only that which spells a time."""
    fresh = model.source_type(leaf.address) is None
    return fresh and leaf.extension.accepts(pa.string()) and not _refuses_value(model, leaf, "label")


def _refuses_value(model: "rf.Model", leaf: "rf.RequestBase", value: object) -> bool:
    try:
        model.xs(value=type(leaf)).encode([{"value": value}], rf.Strata.train)
    except rf.RelflowError as error:
        return isinstance(error, rf.DataError)
    return False


def validation_data_for(train: Source, data: Data, dialect: Dialect | None = None) -> Source:
    """`open_table`, with text in the dialect of the training data, and in the types of its columns that are read."""
    if not isinstance(data, str | os.PathLike):
        return open_table(data)
    read = [column for column in train.schema if train.columns is None or column.name in train.columns]
    return open_table(data, split="validate", types=pa.schema(read), dialect=dialect, remembered=train.dialect)


def source_name(leaf: "rf.RequestBase") -> str:
    """The column that a leaf reads, as `--text` names it."""
    return "/".join(str(key) for node in (*reversed(leaf.ancestors[:-1]), leaf) for key in node.source_keys)


def _part(model: Remembering, name: str, kind: type[Part]) -> Part | None:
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
