"""Category: one label out of a vocabulary that grows as training meets new ones."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

import relflow as rf
from relflow_types_builtin import binary_metrics, migrations
from relflow_types_builtin.labels import one_label_target, pretrained_vectors
from relflow_types_builtin.labels import options as labels
from relflow_types_builtin.labels.positive_label import Label, propose, slot_of, unmet

category = rf.Extension(
    name="category",
    types=labels.TYPES,
    arrow=labels.MATCHERS,
    packed=True,
    weighted=True,
    features="label",
    maximized=(*labels.RANKING, *binary_metrics.MAXIMIZED),
    structural={},
    version=2,
    migrate=migrations.category,
)

#: Seeded keys start larger than random ones, which are only noise, so that training builds on them.
_KEY_SCALE = 0.1
_MOST_CLASSES = 10
#: With many labels a model memorises records by them. Hiding this share lowered the loss on every basket task.
_MANY_LABELS, _LABEL_DROPOUT = 100, 0.15


@category.register
class Request(labels.LabelRequest):
    """A label, such as a country or a product. As a target, it is written as `value`, `probability` and `topk`.

    Attributes:
        positive: The label that means yes. A target is then also scored as Boolean is, and written with that label
            as `positive_value` and its chance as `positive_probability`.
    """

    type: Literal["category"] = "category"
    positive: Label | None = None

    @classmethod
    def initialize(cls, model: rf.Model, address: str, vectors: pretrained_vectors.Snapshot) -> None:
        """Seed labels, known or new, with vectors from embed_train. Other labels and every count stay as they are.

        The vectors are centred, rotated and scaled, and reduced by PCA if they are longer than `d_model`. Each call
        chooses its own rotation, so give all of a field's vectors in one, and fit afterwards. A target can then predict
        every label that it was given. In a shared vocabulary, all the inputs get the vectors.

        Args:
            model: A model that no Trainer is running.
            address: One of its Category fields.
            vectors: A pair of labels and a matrix, a snapshot's path, or an Arrow table of labels and vectors.
        """
        embedder = cls.embedder_in(model, address)
        if not model.idle:
            raise rf.TrainingError.at(address, "labels cannot be initialized while a Trainer runs. Wait until it ends.")
        given, matrix = pretrained_vectors.read(vectors, embedder.request)
        rows = torch.from_numpy(pretrained_vectors.project(matrix, model.schema.d_model))  # (labels, d_model)
        slots = torch.from_numpy(embedder.vocabulary.admit(given))
        weight = embedder.table.weight.data
        weight[slots] = (embedder.table.std * rows).to(weight)
        if embedder.request.reconstructed:
            model.decoder(address).table.weight.data[slots] = (_KEY_SCALE * rows).to(weight)


@category.register
class TensorField(labels.ScalarField):
    pass


@category.register
class Embedder(labels.ScalarEmbedder, rf.TableEmbedder):
    fade, blank_when_hidden = labels.FADE, True


@category.register
class Group(rf.TableGroup):
    def bind(self, found: Sequence[rf.Labels], strata: rf.Strata) -> list[NDArray[np.int64]]:
        totals = [vocabulary.total for vocabulary in self.vocabularies]
        slots = super().bind(found, strata)
        for own, vocabulary, before in zip(found, self.vocabularies, totals, strict=True):
            labels.warn_of_identifiers(own.address, vocabulary, before)
        return slots


@category.register
class Decoder(labels.QueryDecoder):
    zero_is_prior, task = True, "classes"

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.ranking = binary_metrics.Ranking()
        self.warned = False

    def positive_slot(self, module: rf.ModelView) -> int | None:
        """None without a positive label, and with one that training has not met, which is warned of once."""
        positive, vocabulary = module.schema.requests[self.address].positive, module.embedder(self.address).vocabulary
        if positive is None:
            return None
        slot = slot_of(positive, vocabulary)
        if slot is None and len(vocabulary) and not self.warned:
            self.warned = True
            logging.getLogger("relflow").warning(unmet(self.address, positive, vocabulary))
        return slot

    def calibrate(self, module: rf.ModelView, decoded: Iterable[tuple[rf.Prediction, Any]]) -> None:
        self.positive_slot(module)  # A fit without validation has not looked for the label yet.


@category.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    address, answered = prediction.address, batch.answered
    if strata != rf.Strata.train and (slot := module.decoder(address).positive_slot(module)) is not None:
        logits = one_label_target.log_odds(module, prediction, slot).detach()[answered.flatten()]
        binary_metrics.track(
            module, address, batch, strata, logits, (batch.targets["content"][answered] == slot).long()
        )
    return one_label_target.loss(module, prediction, batch, strata)


@category.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    members = one_label_target.output(module, address)
    if module.schema.requests[address].positive is None:
        return members
    return pa.struct([*members, ("positive_value", members["value"].type), ("positive_probability", pa.float32())])


@category.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    address = prediction.address
    written = one_label_target.write(module, prediction, one_label_target.output(module, address))
    if module.schema.requests[address].positive is None:
        return written
    if (slot := module.decoder(address).positive_slot(module)) is None:
        added = [pa.nulls(len(written), datatype[name].type) for name in ("positive_value", "positive_probability")]
    else:
        label = module.embedder(address).vocabulary.take(torch.full((len(written),), slot))
        added = [label, one_label_target.log_odds(module, prediction, slot).sigmoid().cpu().numpy()]
    return pa.StructArray.from_arrays([*written.flatten(), *added], fields=list(datatype))


@category.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return source.labels(self.embedder.vocabulary)

    def embed(self, source: rf.Source) -> rf.Symbol:
        return rf.through(self.embedder.table, self.encode(source))

    def write(self, decoded: rf.Decoded) -> dict[str, Any]:
        unmet = {} if self.request.positive is None else dict.fromkeys(["positive_value", "positive_probability"])
        return unmet | one_label_target.exported(self, decoded, self.decoder.positive_slot(self.module))


@category.register
def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    tables = one_label_target.compare(truth, output)
    if "positive_probability" not in output.type.names or output.field("positive_probability").null_count:
        return tables
    truths = pc.equal(one_label_target.spelled(truth), one_label_target.spelled(output.field("positive_value")))
    return tables | binary_metrics.tables(output.field("positive_probability"), truths)


@category.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    kind = values.type
    if pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_boolean(kind):
        return None
    count = len(values.unique())
    options, why = propose(values) if target and count == 2 else ({}, "")
    if count > _MANY_LABELS and not target:
        options["p_unavailable"] = _LABEL_DROPOUT
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        return rf.Suggestion(0.5, f"{count:,} different labels{why}", options)
    if not labels.whole(values):
        return None
    if labels.named_as_code(name):
        return rf.Suggestion(0.6, f"{count:,} different integers, named as codes{why}", options)
    if target and count <= min(_MOST_CLASSES, len(values) / 3):
        return rf.Suggestion(0.6, f"only {count} different integers, taken as classes{why}", options)
    return None
