"""Set: any number of labels out of a growing vocabulary. Their order and their repeats mean nothing."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
import torch
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin.labels import many_labels_target
from relflow_types_builtin.labels import options as labels

set_ = rf.Extension(
    name="set",
    types=labels.TYPES,
    arrow=labels.MATCHERS,
    packed=True,
    weighted=True,
    features="labels",
    maximized=labels.RANKING,
    structural={},
)


@set_.register
class Request(labels.LabelRequest):
    """A list of labels. As a target, it is written as `members`, each with its own probability.

    Attributes:
        topk: Write at most this many members, and score recall and NDCG at it.
        threshold: Write only members with at least this probability. With neither option, the best ten are written.
    """

    type: Literal["set"] = "set"
    topk: Annotated[labels.Count | None, rf.Role.ranking_length] = None  # type: ignore[assignment]
    threshold: Annotated[Annotated[float, pydantic.Field(ge=0.0, le=1.0)] | None, rf.Role.ranking_filter] = None


def _members(field: rf.RaggedField) -> tuple[rf.RaggedField, np.ndarray]:
    """Each set's distinct members, flat and in the order met; and for each set, their start and their count."""
    if not len(field.values):
        return field, np.zeros((0, 2), dtype=np.int64)
    if not hasattr(field.values, "value_lengths"):
        field.refuse(0, "but a Set takes a list of labels. Wrap each value in a list, or use Category.")
    values, owners = field.values.flatten(), pc.list_parent_indices(field.values).to_numpy()
    valid = np.flatnonzero(values.is_valid())
    rows = None if field.rows is None else field.rows[owners[valid]]
    members = labels.as_labels(replace(field, values=values.take(valid), rows=rows))
    ids = rf.Labels.collect(members).ids(members.values)
    first = np.sort(np.unique(owners[valid] * len(ids) + ids, return_index=True)[1])
    counts = np.bincount(owners[valid][first], minlength=len(field.values))
    members = replace(members, values=members.values.take(first), rows=None if rows is None else rows[first])
    return members, np.stack([np.cumsum(counts) - counts, counts], axis=1)


@set_.register
class TensorField(rf.TensorFieldBase):
    """Content is a span of `members`, and the targets' content a span of `answers`, so no set is padded."""

    members: Tensor
    answers: Tensor
    labels: rf.Labels
    sets: int

    @classmethod
    def new(
        cls,
        input: rf.RaggedField,
        target: rf.RaggedField,
        present: Tensor,
        trainable: Tensor,
        inferred: Tensor,
        address: rf.Address,
        schema: rf.Schema,
        strata: rf.Strata,
        context: rf.Context,
    ) -> Self:
        (seen, seen_spans), (wanted, wanted_spans) = _members(input), _members(target)
        pristine = context.pristine
        # Unless a mask divides them, the input or the target is all that there is.
        exposed = seen if pristine is input else wanted if pristine is target else pristine and _members(pristine)[0]
        dictionary = rf.Labels.collect(seen, wanted, exposed=exposed)
        ids = dictionary.ids(seen.values)
        named = schema.holds(schema.requests[address])
        held = (input.placement.repeat(seen_spans[:, 1]), ids.copy()) if named else None
        if strata == rf.Strata.train:
            ids[labels.unavailable(len(ids), schema.requests[address], context)] = -1
        targets = {"state": torch.tensor(target.dense), "content": torch.from_numpy(target.place(wanted_spans))}
        return cls(
            state=torch.tensor(input.dense),
            content=torch.from_numpy(input.place(seen_spans)),
            present=present,
            trainable=trainable,
            inferred=inferred,
            targets=TensorDict(targets, target.shape),
            members=torch.from_numpy(ids),
            answers=torch.from_numpy(dictionary.ids(wanted.values)),
            labels=dictionary,
            held=held,
            sets=len(pristine.values) if pristine else 0,
        )

    @property
    def unseen(self) -> Tensor:
        slots, owners = many_labels_target.expand(self.content.reshape(-1, 2), self.members)
        return (owners[slots < 0].bincount(minlength=self.state.numel()) > 0).view(self.state.shape)


@set_.register
class Embedder(rf.EmbedderBase):
    sets: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.vocabulary = rf.Vocabulary()
        self.table = self.vocabulary.table(schema.d_model, std=0.3, fade=labels.FADE)
        #: What the number of known members, and of unknown ones, add.
        self.sizes = nn.Parameter(0.1 * torch.randn(2, schema.d_model))
        self.register_buffer("sets", torch.zeros((), dtype=torch.int64))

    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        before = self.vocabulary.total
        slots = self.vocabulary.bind(field.labels, strata).to(field.state.device)
        if strata == rf.Strata.train:
            self.sets += sum(rf.gather(field.sets))
            labels.warn_of_identifiers(self.address, self.vocabulary, before)
        bound: TensorField = field.replace(members=slots[field.members], answers=slots[field.answers])
        return bound

    def forward(self, inputs: rf.TensorInput) -> rf.Parcel:
        assert inputs.members is not None
        slots, owners = many_labels_target.expand(inputs.content, inputs.members)
        rows = self.table(slots)  # (members, d_model), zeros for the unknown
        total = rows.new_zeros(len(inputs.state), rows.shape[1]).index_add(0, owners, rows)
        known = owners[slots >= 0].bincount(minlength=len(inputs.state))
        counts = torch.stack([known, inputs.content[:, 1] - known], dim=1).to(rows.dtype)
        return self.parcel(total / counts[:, :1].clamp(min=1).sqrt() + counts.log1p() @ self.sizes)


@set_.register
class Decoder(labels.QueryDecoder):
    zero_is_prior = True


set_.register(many_labels_target.loss)
set_.register(many_labels_target.output)
set_.register(many_labels_target.write)


@set_.register
class Export(rf.ExportBase):
    def embed(self, source: rf.Source) -> rf.Symbol:
        embedder = self.embedder
        slots, owners = source.label_sets(embedder.vocabulary)
        total = rf.through(embedder.table, slots).added(owners, source.count, self.module.schema.d_model)
        counts = source.graph.stack([slots >= 0, slots < 0]).cast(np.float32).added(owners, source.count, 2)
        vectors: rf.Symbol = total / counts.column([0]).clamp(1).sqrt() + (counts + 1).log() @ embedder.sizes
        return vectors

    def write(self, decoded: rf.Decoded) -> dict[str, rf.Entries]:
        return many_labels_target.exported(self, decoded)


@set_.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    """Lists of text, of codes, or of a target's integers. Where members repeat, a Branch keeps their count."""
    if not hasattr(values, "value_lengths"):
        return None
    members = values.flatten()
    textual = pa.types.is_string(members.type) or pa.types.is_large_string(members.type)
    if not textual and not (pa.types.is_integer(members.type) and (target or labels.named_as_code(name))):
        return None
    pairs = pa.table({"list": pc.list_parent_indices(values), "member": members})
    if not target and len(pairs.group_by(pairs.column_names).aggregate([])) < len(pairs):
        return None
    return rf.Suggestion(0.5, f"lists out of {len(members.drop_null().unique()):,} different labels")
