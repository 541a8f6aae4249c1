"""Rules on the way from Arrow to vectors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch

from relflow.schema.mask import Mask
from relflow.tokens import Tokens
from relflow_conformance.cases import SHAPES, Case, Item, arrow
from relflow_conformance.differences import ROUNDING, close, require, same_output
from relflow_conformance.rule import rule
from relflow_conformance.subject import WIDTH, Subject


@rule()
def nested_axes_follow_the_schema(subject: Subject, case: Case) -> None:
    """In schema geometry a field has one axis for each repeated branch, and where no item is, it is padded."""
    with subject.padded():
        batch = subject.model(case.shape).encode(subject.table(case), "test")
    field, shape = batch[case.address], (len(case.rows), *case.lengths)
    found = tuple(field.state.shape)
    require([n for n in found if n != 1] == [n for n in shape if n != 1], f"state has the shape {found}, not {shape}.")
    padding = torch.ones(field.state.numel(), dtype=torch.bool)
    padding[batch.parts[0].positions[case.address].slots] = False
    require((field.state.flatten()[padding] == Tokens.padded).all(), "A position without an item is not padded.")
    for name in ("present", "trainable"):
        require(not getattr(field, name).flatten()[padding].any(), f"A padded position is {name}.")


@rule()
def positions_keep_their_states(subject: Subject, case: Case) -> None:
    """Null, masked and skipped positions keep the state and the bits that the runtime gave them."""
    batch = subject.model(case.shape).encode(subject.table(case), "test")
    slots = batch.parts[0].positions[case.address].slots
    field = batch[case.address] if slots is None else batch[case.address].take(slots)
    for place, (row, item) in enumerate(case.kept()):
        selected = item.hide and not item.skip and subject.can_be_target
        bits = {"present": not item.skip, "trainable": selected} | ({} if item.skip else {"inferred": item.hide})
        for name, expected in bits.items():
            require(bool(getattr(field, name)[place]) == expected, f"{name} is not {expected} for {item}.")
        own = {Tokens.null} if item.value is None else {Tokens.valued, Tokens.other}
        if row.veil or any(value is None for value in row.companions.values()):
            # A value that is relative to a missing one may itself count as missing.
            own |= {Tokens.null, Tokens.masked, Tokens.other}
        state, target = Tokens(int(field.state[place])), Tokens(int(field.targets["state"][place]))
        if not item.skip:
            require(state in ({Tokens.masked} if item.hide else own), f"The state is {state.name} for {item}.")
        if selected:
            require(target in own, f"The target's state is {target.name} for {item}.")


@rule()
def embeddings_are_compact_and_finite(subject: Subject, case: Case) -> None:
    """The embedder gives one finite vector of the model's width for each present position, even if there is none."""
    model = subject.model(case.shape)
    field = model.encode(subject.table(case), "test")[case.address]
    index = field.present.flatten().nonzero()[:, 0]
    with torch.no_grad():
        payload = model.embedder(case.address)(field.inputs(index)).payload
    expected = (len(index), WIDTH)
    require(payload.shape == expected, f"The payload has the shape {tuple(payload.shape)}, not {expected}.")
    require(payload.isfinite().all(), "The payload holds NaN or an infinity.")


@rule(applies=lambda subject: subject.extension.components["Embedder"].pointwise)
def pointwise_vectors_follow_their_own_input(subject: Subject, case: Case) -> None:
    """With pointwise=True, a position has the same vector alone as among others, in training too."""
    model = subject.model_for(case).train()
    field, embedder = model.encode(subject.table(case), "train")[case.address], model.embedder(case.address)
    index = field.present.flatten().nonzero()[:, 0]
    for place, together in zip(index, embedder(field.inputs(index)).payload, strict=True):
        alone = embedder(field.inputs(place[None])).payload[0]
        require(
            torch.allclose(alone, together, rtol=ROUNDING, atol=ROUNDING),
            "A vector depends on chance or on other positions. Set pointwise = False.",
        )


@rule(applies=lambda subject: subject.extension.packed and "Group" in subject.extension.components)
def group_equals_fields_alone(subject: Subject, case: Case) -> None:
    """Two fields in a Group learn the same state, and give the same vectors, as they do one by one."""
    # A mask that selects nothing keeps a field out of any group.
    together, alone = (subject.model_for(case, mask=mask, twin=True) for mask in ((), Mask(rate=0.0)))
    state = together.state_dict()
    for name, learned in alone.state_dict().items():
        require(close(state[name].double(), learned.double()), f"In a Group, {name} differs.")
    for table in (subject.table(case), subject.table(subject.varied(case.shape))):
        same_output(together.predict(table), alone.predict(table), subject.reference(case.shape), "In a Group")


def _large(datatype: pa.DataType) -> pa.DataType:
    if pa.types.is_list(datatype):
        return pa.large_list(_large(datatype.value_type))
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(datatype, datatype)


def _layouts(subject: Subject, case: Case) -> Iterator[tuple[str, pa.Table]]:
    def sliced(values: list[Any]) -> pa.Array:
        return subject.column([subject.pool.values[-1], *values, subject.pool.values[-1]]).slice(1, len(values))

    def dictionary(values: list[Any]) -> pa.Array:
        indices = [None if value is None else len(values) - 1 - place for place, value in enumerate(values)]
        entries = [subject.pool.values[0] if value is None else value for value in reversed(values)]
        return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), subject.column(entries))

    def large(values: list[Any]) -> pa.Array:
        return subject.column(values).cast(_large(subject.pool.type))

    table, half = subject.table(case), len(case.rows) // 2
    yield "chunks", pa.concat_tables([table.slice(0, half), table.slice(half)])
    yield "a sliced table", subject.table(replace(case, rows=(case.rows[-1], *case.rows))).slice(1)
    yield "sliced values", arrow(case, sliced, subject.companion_pools)
    yield "dictionary encoding", arrow(case, dictionary, subject.companion_pools)
    yield "64-bit offsets", arrow(case, large, subject.companion_pools, pa.LargeListArray)


def _layout_cases(subject: Subject) -> list[Case]:
    whole = subject.listed([Item(value) for value in subject.pool.values[:8]])
    nulls = subject.listed([Item(None), Item(None, hide=True)], SHAPES[1])
    return [whole, nulls, *map(subject.varied, SHAPES)]


@rule(cases=_layout_cases, shrinks=40)
def arrow_layout_changes_no_output(subject: Subject, case: Case) -> None:
    """Chunks, slices, dictionaries, 64-bit offsets and untyped nulls give the output of the plain layout."""
    expected, model = subject.predict(case), subject.model(case.shape)
    for layout, table in _layouts(subject, case):
        same_output(model.predict(table), expected, subject.reference(case.shape), f"With {layout}")
    if {item.value is None for _, item in case.kept()} == {True}:
        # Only a model that has learned no type for the field hands the null type to its datatype.
        model, untyped = (
            subject.untrained(case.shape),
            arrow(case, lambda values: pa.nulls(len(values)), subject.companion_pools),
        )
        same_output(model.predict(untyped), model.predict(subject.table(case)), {}, "With the null type")
