"""What the datatypes with a vocabulary share: their options, what counts as a label, and the accessors."""

import datetime
import logging
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pydantic
from numpy.typing import NDArray

import relflow as rf

TYPES = (str, int | float, bytes, bool, datetime.date, Decimal)
MATCHERS: dict[type, Any] = {Decimal: pa.types.is_decimal}

_ENOUGH_TO_JUDGE = 10_000


class LabelRequest(rf.RequestBase):
    """The options of a field with a vocabulary.

    Attributes:
        p_unavailable: The chance that training hides an input's label, which teaches the model to do without it.
        topk: How many labels to write, and to score recall and NDCG at.
    """

    p_unavailable: Annotated[float, pydantic.Field(ge=0.0, le=1.0)] = 0.01
    topk: Annotated[int, pydantic.Field(ge=1, strict=True)] = 5

    @classmethod
    def vocabulary(cls, model: rf.Model, address: str) -> tuple[Any, ...]:
        """The field's labels, in slot order."""
        labels: tuple[Any, ...] = cls.embedder_in(model, address).vocabulary.labels
        return labels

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
        field.require(whole, "but a float is a label only if it is an exact integer. Use Number, or cast to string.")
        values = values.cast(pa.int64())
    return field if values is field.values else replace(field, values=values)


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


def warn_of_identifiers(embedder: Any, total_before: int) -> None:
    """Say so, once, if the vocabulary's first exposures have nearly all been to different labels."""
    vocabulary = embedder.vocabulary
    if total_before < _ENOUGH_TO_JUDGE <= vocabulary.total and len(vocabulary) > 0.95 * vocabulary.total:
        logging.getLogger("relflow").warning(
            f"{embedder.address}: {len(vocabulary):,} of the first {vocabulary.total:,} labels are new, and each takes "
            "a row of memory. If they are identifiers that seldom repeat, use Hash, which stores nothing."
        )


class ScalarEmbedder(rf.LabelEmbedder):
    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        before = self.vocabulary.total
        bound = super().bind(field, strata)
        warn_of_identifiers(self, before)
        return bound
