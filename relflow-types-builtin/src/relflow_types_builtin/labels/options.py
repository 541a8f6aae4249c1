"""What the datatypes with a vocabulary share: their options, what counts as a label, and the accessors."""

import datetime
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Protocol, Self, overload

import numpy as np
import pyarrow as pa
import pydantic
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin.labels.held_labels import PointingDecoder

TYPES = (str, int | float, bytes, bool, datetime.date, Decimal)
MATCHERS: dict[type, Any] = {Decimal: pa.types.is_decimal}

Count = Annotated[int, pydantic.Field(ge=1, strict=True)]

#: The metrics of a target of labels of which more is better.
RANKING = ("*accuracy", "*recall_at_*", "*ndcg_at_*", "coverage")

#: Rows start at full size for this many labels. Starting large, a rare one is noise that training never removes.
FADE = 4

_EXPOSURES_BEFORE_WARNING = 10_000
_CODE_WORDS = {"id", "code", "zip", "zipcode", "postcode", "sku", "mcc", "class", "label", "category", "type"}


class _Accessor(Protocol):
    def __call__(self, model: rf.Model, address: str) -> tuple[Any, ...]: ...


class _NameOrLabels:
    """On a field, the name of its shared vocabulary or None. On a datatype, the function that lists its labels."""

    @overload
    def __get__(self, request: None, datatype: "type[LabelRequest]") -> _Accessor: ...

    @overload
    def __get__(self, request: "LabelRequest", datatype: "type[LabelRequest]") -> str | None: ...

    def __get__(self, request: "LabelRequest | None", datatype: "type[LabelRequest]") -> Any:
        def vocabulary(model: rf.Model, address: str) -> tuple[Any, ...]:
            """The field's labels, in slot order."""
            labels: tuple[Any, ...] = datatype.embedder_in(model, address).vocabulary.labels
            return labels

        return vocabulary if request is None else request.vocabulary_name


class LabelRequest(rf.RequestBase):
    """The options of a field with a vocabulary.

    Attributes:
        p_unavailable: The chance that training hides an input's label, which teaches the model to do without it.
        topk: How many labels to write, and to score recall and NDCG at.
        sample_above: With more labels than this, training scores a sample of them. None never samples.
        negatives: How many labels each training step then draws.
        exclude_seen: As a target, give only labels that the record does not hold in a field of its `vocabulary`.
    """

    p_unavailable: Annotated[float, pydantic.Field(ge=0.0, le=1.0), rf.Role.label_dropout] = 0.01
    topk: Annotated[Count, rf.Role.ranking_length] = 5
    sample_above: Count | None = 4096
    negatives: Count = 1024
    exclude_seen: Annotated[pydantic.StrictBool, rf.Role.excludes_held] = False

    vocabulary: ClassVar[_NameOrLabels] = _NameOrLabels()

    @pydantic.model_validator(mode="after")
    def check_exclusion(self) -> Self:
        if self.exclude_seen and self.vocabulary_name is None:
            raise ValueError(
                "exclude_seen=True needs to know where labels are seen. Give it and those fields one vocabulary=."
            )
        return self

    @classmethod
    def counts(cls, model: rf.Model, address: str) -> Mapping[Any, int]:
        """How often training met each label, before masking. Every epoch counts again."""
        counts: Mapping[Any, int] = cls.embedder_in(model, address).vocabulary.counts
        return counts

    @classmethod
    def embedder_in(cls, model: rf.Model, address: str) -> Any:
        embedder = model.embedder(address)
        if embedder.request.type != cls.extension.name:
            raise rf.SchemaError(
                f"{address} is a {embedder.request.type} field, not {cls.extension.name}. Ask its own datatype."
            )
        return embedder


def as_labels(field: rf.RaggedField) -> rf.RaggedField:
    """The field, with whole floats as integers: that is how pandas holds an integer column with a gap."""
    values = field.scalars()
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
        remedy = "Use Number, or cast to string: for a text file, fit with --text COLUMN."
        field.require(whole, f"but a float is a label only if it is an exact integer. {remedy}")
        values = values.cast(pa.int64())
    return field if values is field.values else replace(field, values=values)


def whole(numbers: pa.Array) -> bool:
    """Whether these numbers can all be labels."""
    if pa.types.is_floating(numbers.type):
        floats = numbers.to_numpy()
        return bool(((floats == np.floor(floats)) & (np.abs(floats) < 2.0 ** np.finfo(floats.dtype).nmant)).all())
    return bool(pa.types.is_integer(numbers.type) or numbers.type.scale == 0)


def named_as_code(name: str) -> bool:
    """Whether a name such as `store_id` or `ZipCode` says that its numbers are not quantities."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return bool(words) and not _CODE_WORDS.isdisjoint({words[-1].lower(), words[-1].lower().removesuffix("s")})


def admit(embedder: Any, given: list[Any]) -> Tensor:
    """The slots of labels that the user names. New ones join the vocabulary, with no exposures."""
    if len({type(label) for label in given}) > 1:
        raise rf.DataError.at(embedder.address, "the labels have several types. Give them all as one.")
    try:
        column = embedder.request.extension.prepare(pa.array(given), embedder.address)
    except (pa.ArrowException, OverflowError) as error:
        raise rf.DataError.at(embedder.address, f"a label has no Arrow form ({error}). Give it as a string.") from error
    if column.null_count:
        raise rf.DataError.at(embedder.address, "None and NaN are not labels. Leave them out.")
    field = as_labels(rf.RaggedField.packed(column, embedder.address, np.arange(len(column))))
    dictionary = rf.Labels.collect(field)
    return torch.from_numpy(embedder.vocabulary.admit(dictionary)[dictionary.ids(field.values)])


def unavailable(count: int, request: LabelRequest, context: rf.Context) -> NDArray[np.bool_]:
    """Which of `count` input labels this training batch pretends not to know."""
    return context.random.random(count) < request.p_unavailable


class ScalarField(rf.LabelField):
    @classmethod
    def normalize(cls, field: rf.RaggedField, request: LabelRequest) -> rf.RaggedField:
        return as_labels(field)

    @classmethod
    def augment(cls, ids: NDArray[np.int64], request: LabelRequest, context: rf.Context) -> NDArray[np.int64]:
        return np.where(unavailable(len(ids), request, context), -1, ids)


def warn_of_identifiers(address: str, vocabulary: rf.Vocabulary, total_before: int) -> None:
    """Say so, once, if the vocabulary's first exposures have nearly all been to different labels."""
    if (
        total_before < _EXPOSURES_BEFORE_WARNING <= vocabulary.total
        and len(vocabulary) > 0.95 * vocabulary.total
        and vocabulary.name is None
    ):
        logging.getLogger("relflow").warning(
            f"{address}: {len(vocabulary):,} of the first {vocabulary.total:,} labels are new, and each takes "
            "a row of memory. If they are identifiers that seldom repeat, use Hash, which stores nothing."
        )


class ScalarEmbedder(rf.LabelEmbedder):
    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        before = self.vocabulary.total
        bound = super().bind(field, strata)
        warn_of_identifiers(self.address, self.vocabulary, before)
        return bound


class QueryDecoder(PointingDecoder):
    """Gives a query for each position, which is only scored against the keys of the labels that are needed."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, schema.d_model)

    def attach(self, embedder: Any) -> None:
        self.table: rf.Table = embedder.vocabulary.table(self.head.out_features, std=0.02)
        super().attach(embedder)

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"query": self.head(pooled)}, pooled.shape[:-1])

    def keys(self, slots: Tensor) -> Tensor:
        return self.table.rows(slots)
