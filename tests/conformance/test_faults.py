"""Each mistake that an author might make is caught by the rule that is meant for it."""

import os
import threading

import numpy as np
import pyarrow as pa
import pydantic
import pytest
import torch
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.nn import functional

import relflow as rf
from relflow.testing import Violation
from tests.conformance.specimen import (
    JOINS,
    BlendedExport,
    Exported,
    Field,
    Head,
    Line,
    Options,
    defined,
    rules_of,
    squared_error,
    suite,
)


def altering(change):
    """A TensorField whose attributes `change(field, arguments)` replaces."""

    class Altered(Field):
        @classmethod
        def new(cls, **given):
            field = Field.new(**given)
            return field.replace(**change(field, given))

    return Altered


def embedding(change):
    """An Embedder whose vectors pass through `change(embedder, vectors, content)`."""

    class Changed(Line):
        def vectors(self, content):
            return change(self, super().vectors(content), content)

    return Changed


class Unbiased(rf.LinearGroup):
    def features(self, content):
        return content[:, None]

    def weights(self):
        return torch.stack([embedder.line.weight.T for embedder in self.embedders])


def nulls_as_values(field, given):
    return {"state": field.state.masked_fill(field.state == rf.Tokens.null, rf.Tokens.valued)}


def padding_as_nulls(field, given):
    return {"state": field.state.masked_fill(field.state == rf.Tokens.padded, rf.Tokens.null)}


def centred_on_pristine(field, given):
    pristine = given["context"].pristine
    return {"content": field.content - (sum(pristine.values.to_pylist()) / 100 if pristine else 0)}


def shifted_by_targets(field, given):
    return {"content": field.content + field.targets["content"].sum()}


class Noisy(Line):
    pointwise = True

    def vectors(self, content):
        return functional.dropout(super().vectors(content), training=self.training)


class Unsaved(Options):
    unit: float = pydantic.Field(10.0, exclude=True)


class NeedsType(Field):
    @classmethod
    def encode(cls, field, request, context):
        return np.array(field.values.to_pylist(), dtype=f"int{field.values.type.bit_width}").astype(np.float32)


class NeedsValues(Field):
    @classmethod
    def encode(cls, field, request, context):
        rows = super().encode(field, request, context)
        return rows - 0 * rows.max()


class ByProcess(Field):
    """As with Python's own `hash` of a string, the encoding depends on the process."""

    home = os.getpid()

    @classmethod
    def encode(cls, field, request, context):
        return super().encode(field, request, context) + np.float32(os.getpid() != cls.home)


class Spare(Line):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.forgotten = nn.Linear(1, 1)


class Restless(Line):
    def bind(self, field, strata):
        self.shift += field.content.sum()
        return field


class Rows(rf.LabelEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model)

    def vectors(self, content):
        return self.table(content)


class HoldsTheUnmasked(rf.LabelField):
    """Its positions are the input's, but in training its labels come from the field before masking."""

    @classmethod
    def new(cls, **given):
        field, pristine = super().new(**given), given["context"].pristine
        if field.held is None or pristine is None:
            return field
        return field.replace(held=(field.held[0], field.labels.ids(pristine.values)[: len(field.held[0])]))


class HoldsTheHidden(rf.LabelField):
    @classmethod
    def new(cls, **given):
        field, pristine = super().new(**given), given["context"].pristine
        if field.held is None or pristine is None:
            return field
        return field.replace(held=(pristine.placement, field.labels.ids(pristine.values)))


class Forgetful(Rows):
    """Draws its table again whenever a label is admitted."""

    def bind(self, field, strata):
        size, bound = len(self.vocabulary), super().bind(field, strata)
        if len(self.vocabulary) > size:
            nn.init.normal_(self.table.weight)
        return bound


class LeavesTargets(Rows):
    def bind(self, field, strata):
        return super().bind(field, strata).replace(targets=field.targets)


class Keys(rf.DecoderBase):
    def attach(self, embedder):
        self.keys = embedder.vocabulary.table(embedder.table.weight.shape[1])
        self.vocabulary_of = lambda: embedder.vocabulary

    def decode(self, pooled):
        logits = pooled @ self.keys.rows().T
        labels = torch.tensor([*self.vocabulary_of().labels, 0], dtype=torch.float32)
        best = labels[functional.pad(logits, (0, 1), value=-torch.inf).argmax(-1)]
        return TensorDict({"logits": logits, "value": best / self.request.unit}, pooled.shape[:-1])


def of_labels(error, embedder=Rows):
    """A target of labels, whose loss is `error(logits, slots)` of the answered positions."""

    def loss(prediction, batch):
        return error(prediction.payload["logits"][batch.answered], batch.targets["content"][batch.answered])

    return {"field": rf.LabelField, "embedder": embedder, "decoder": Keys, "error": loss}


def entropy_of_known(logits, slots):
    return functional.cross_entropy(logits[slots >= 0], slots[slots >= 0], reduction="sum") / len(slots)


class Logarithms(Field):
    @classmethod
    def encode(cls, field, request, context):
        return np.arcsinh(np.array(field.values.cast(pa.float32())))


class Angles(Field):
    """Ten units are one turn."""

    @classmethod
    def encode(cls, field, request, context):
        return super().encode(field, request, context) % 1


def explained_variance(prediction, batch):
    return 1 - squared_error(prediction, batch) / batch.targets["content"][batch.answered].var(correction=0)


def waits(truth, output, shift):
    columns = {"predicted": np.asarray(output.field(0)) + shift, "actual": truth}
    return {"waits": pa.table(columns | {"observed": [place % 3 > 0 for place in range(len(truth))]})}


class Deaf(Head):
    def decode(self, pooled):
        return super().decode(0 * pooled)


class ExportedWithoutUnit(Exported):
    def embed(self, source):
        return rf.through(self.embedder.line, source.numbers().unsqueeze())


class ExportedWithoutBias(Exported):
    def write(self, decoded):
        return {"value": (decoded.pooled @ self.decoder.head.weight.T).column(0) * self.request.unit}


class EncodedWithoutUnit(BlendedExport):
    def encode(self, source):
        return source.numbers()


class BlendedInUnits(BlendedExport):
    def write(self, decoded):
        return {"value": decoded.blended(Exported.write(self, decoded)["value"])}


def unmasked_error(prediction, batch):
    return (prediction.payload["value"] - batch.targets["content"]).square().mean()


def logarithmic_error(prediction, batch):
    return (prediction.payload["value"] - batch.targets["content"].log())[batch.answered].square().mean()


def diluted_error(prediction, batch):
    return squared_error(prediction, batch) / batch.state.numel()


FAULTS = {
    "a write that raises": ("no_component_crashes", {"written": lambda values: values.no_such_method()}),
    "targets numbered by their batch": ("targets_are_bound_to_slots", of_labels(entropy_of_known, LeavesTargets)),
    "an unknown answer as an index": ("unknown_answer_does_not_reach_the_loss", of_labels(functional.cross_entropy)),
    "an unknown answer read as the last label": (
        "unknown_answer_does_not_reach_the_loss",
        of_labels(lambda logits, slots: -logits.log_softmax(1)[range(len(slots)), slots].mean()),
    ),
    "an unknown answer clamped to the first label": (
        "unknown_answer_does_not_reach_the_loss",
        of_labels(lambda logits, slots: functional.cross_entropy(logits, slots.clamp(min=0))),
    ),
    "a mean of no known answers": (
        "unknown_answer_does_not_reach_the_loss",
        of_labels(lambda logits, slots: functional.cross_entropy(logits, slots, ignore_index=-1)),
    ),
    "a metric that divides by no variance": ("metrics_are_finite_or_absent", {"metric": explained_variance}),
    "predictions in log units": (
        "predictions_approach_the_truth",
        {"field": Logarithms, "written": lambda values: values / 8},
    ),
    "an option left out of the JSON": ("schema_survives_a_round_trip", {"request": Unsaved}),
    "padding marked as null": ("nested_axes_follow_the_schema", {"field": altering(padding_as_nulls)}),
    "nulls marked as values": ("positions_keep_their_states", {"field": altering(nulls_as_values)}),
    "skipped positions kept": (
        "positions_keep_their_states",
        {"field": altering(lambda field, given: {"present": field.state != rf.Tokens.padded})},
    ),
    "a division by zero": (
        "embeddings_are_compact_and_finite",
        {"embedder": embedding(lambda _, v, x: v / x[:, None])},
    ),
    "a narrow payload": ("embeddings_are_compact_and_finite", {"embedder": embedding(lambda _, v, x: v[:, :8])}),
    "a column of the null type": ("arrow_layout_changes_no_output", {"field": NeedsType}),
    "targets in the input": ("hidden_values_change_no_output", {"field": altering(shifted_by_targets)}),
    "pristine values in the input": ("hidden_values_change_no_output", {"field": altering(centred_on_pristine)}),
    "a maximum of no values": ("target_is_predicted_without_its_source", {"field": NeedsValues}),
    "batch statistics": ("row_alone_equals_row_in_a_batch", {"embedder": embedding(lambda _, v, x: v - v.mean(0))}),
    "a loss diluted by padding": ("packed_equals_padded", {"error": diluted_error, "packed": True}),
    "NaN in the output": ("output_is_stable_arrow", {"written": lambda values: (-values.abs() - 1).sqrt()}),
    "rows filtered from the output": ("output_is_stable_arrow", {"written": lambda values: values.flatten()[1:]}),
    "noise in prediction": (
        "prediction_is_repeatable",
        {"written": lambda values: values + float(np.random.default_rng().normal(scale=1e3))},
    ),
    "the logarithm of a negative target": ("losses_are_finite", {"error": logarithmic_error}),
    "a loss over every position": ("loss_reads_only_selected_targets", {"error": unmasked_error}),
    "sample weights claimed but ignored": ("weights_equal_repeated_rows", {"weighted": True}),
    "a detached embedding": ("gradients_reach_the_parameters", {"embedder": embedding(lambda _, v, x: v.detach())}),
    "an unused layer": ("gradients_reach_the_parameters", {"embedder": Spare}),
    "an embedding that ignores the value": (
        "loss_falls_when_the_value_tells_the_target",
        {"embedder": embedding(lambda _, v, x: 0 * v)},
    ),
    "a decoder that ignores its context": ("loss_falls_when_an_input_tells_the_value", {"decoder": Deaf}),
    "dropout in a pointwise embedder": ("pointwise_vectors_follow_their_own_input", {"embedder": Noisy}),
    "learning in every stage": ("evaluation_changes_no_state", {"embedder": Restless}),
    "state in a plain attribute": (
        "saved_model_predicts_the_same",
        {
            "embedder": embedding(lambda self, v, x: functional.softplus(v + getattr(self, "mean", 0))),
            "seen": lambda embedder, mean: setattr(embedder, "mean", 1 + float(mean)),
        },
    ),
    "held labels read before masking": (
        "hidden_labels_are_never_held",
        {"field": HoldsTheUnmasked, "embedder": Rows, "decoder": None},
    ),
    "held positions that are hidden": (
        "hidden_labels_are_never_held",
        {"field": HoldsTheHidden, "embedder": Rows, "decoder": None},
    ),
    "a table drawn again on growth": (
        "growth_keeps_what_was_learned",
        {"field": rf.LabelField, "embedder": Forgetful, "decoder": None},
    ),
    "a suggestion with an option that the request lacks": (
        "suggestion_builds_a_field_for_its_column",
        {"suggested": lambda values: rf.Suggestion(0.5, "numbers", {"units": 2.0})},
    ),
    "a suggestion for lists, which the field cannot read": (
        "suggestion_builds_a_field_for_its_column",
        {"suggested": lambda values: rf.Suggestion(0.5, "anything")},
    ),
    "residuals in the user's own type": (
        "comparison_has_the_agreed_tables",
        {"compared": lambda truth, output: {"residuals": pa.table({"predicted": output.field(0), "actual": truth})}},
    ),
    "a group that forgets the bias": ("group_equals_fields_alone", {"group": Unbiased, "packed": True}),
    "an exported input that forgets an option": ("exported_equals_eager", {"export": ExportedWithoutUnit}),
    "an exported target that forgets the bias": ("exported_equals_eager", {"export": ExportedWithoutBias}),
    "numbers declared as a label": ("trees_read_the_declared_features", {"features": "label"}),
    "exported features that forget an option": (
        "trees_read_the_declared_features",
        JOINS | {"export": EncodedWithoutUnit},
    ),
    "a loss that leaves out the blend": ("blend_changes_loss_and_output_alike", JOINS | {"error": squared_error}),
    "a write that drops the blend": (
        "blend_changes_loss_and_output_alike",
        JOINS | {"scores": lambda each: 0 * each.blended(each.payload["value"]) + each.payload["value"]},
    ),
    "a write that blends other scores": (
        "blend_changes_loss_and_output_alike",
        JOINS | {"scores": lambda each: each.blended(each.payload["value"] + 1) - 1},
    ),
    "an export that blends in other units": ("blend_changes_loss_and_output_alike", JOINS | {"export": BlendedInUnits}),
    "an encoding that depends on the process": ("forked_workers_change_nothing", {"field": ByProcess}),
    "a request that no other process can import": ("spawned_workers_change_nothing", {}),
    "learning without the other ranks": (
        "ranks_learn_the_same_state",
        {"seen": lambda embedder, mean: embedder.shift.add_(mean)},
    ),
}


def violation(rule, parts):
    with defined(**parts), pytest.raises(Violation) as caught:
        getattr(suite(options={"unit": 8.0}, processes=("fork", "spawn", "ddp")), f"test_{rule}")()
    return caught.value


#: These are run through every rule, since they might be blamed on another.
ALONE = (
    "a write that raises",
    "targets numbered by their batch",
    "an unknown answer as an index",
    "predictions in log units",
)


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault not in ALONE])
def test_a_fault_is_caught_by_its_rule(fault):
    assert violation(*FAULTS[fault]).rule == FAULTS[fault][0]


@pytest.mark.parametrize(("fault", "component"), list(zip(ALONE, ("write", None, "loss", None), strict=True)))
def test_a_fault_fails_one_rule_and_those_that_it_blocks_point_there(fault, component):
    (rule, parts), failed, skipped = FAULTS[fault], [], []
    with defined(**parts):
        tests = suite(options={"unit": 8.0}, processes=())
        for name in [name for name in vars(type(tests)) if name.startswith("test_")]:
            try:
                getattr(tests, name)()
            except Violation as caught:
                failed.append(caught)
            except pytest.skip.Exception as skip:
                skipped.append(str(skip))
    assert [(each.rule, each.component) for each in failed] == [(rule, component)]
    assert all(f"See test_{rule}." in reason for reason in skipped)
    if component:
        assert skipped
        assert str(failed[0]).startswith(f"{component} of the datatype 'specimen' crashed.")


def test_a_crash_is_named_for_the_method_that_the_author_wrote():
    assert violation("no_component_crashes", {"field": NeedsValues}).component == "TensorField.encode"


def test_ranks_that_hang_are_ended():
    with defined(seen=lambda *_: threading.Event().wait()), pytest.raises(Violation, match="not finished after 1 sec"):
        suite(processes=("ddp",), ranks_timeout=1).test_ranks_learn_the_same_state()


def test_a_correct_target_of_labels_keeps_the_rules_on_labels():
    with defined(**of_labels(entropy_of_known)):
        tests = suite()
        tests.test_targets_are_bound_to_slots()
        tests.test_unknown_answer_does_not_reach_the_loss()


def test_an_output_that_the_loss_takes_for_the_truth_is_right():
    with defined(field=Angles):
        suite().test_predictions_approach_the_truth()


def test_waits_from_compare_are_held_against_the_truth(monkeypatch):
    monkeypatch.setattr("relflow_conformance.rules.predictions._ROUNDS", 0)
    caught = violation("predictions_approach_the_truth", {"compared": lambda *given: waits(*given, shift=-30)})
    assert "In 'waits' from compare" in str(caught)


def test_an_author_says_how_far_an_output_in_other_terms_is(monkeypatch):
    monkeypatch.setattr("relflow_conformance.rules.predictions._ROUNDS", 0)

    def error(self, value, output):
        return abs(output["value"] + value)

    with defined(written=torch.neg):
        suite(prediction_error=error).test_predictions_approach_the_truth()
        assert "predictions_approach_the_truth" not in rules_of(suite(comparable=False))
    with defined(), pytest.raises(Violation, match="mean error"):
        suite(prediction_error=error).test_predictions_approach_the_truth()


def test_an_output_with_nothing_to_compare_is_skipped_with_the_remedy():
    class Lengths(Field):
        @classmethod
        def encode(cls, field, request, context):
            return np.array([len(value) for value in field.values.to_pylist()], np.float32)

    with defined(field=Lengths), pytest.raises(pytest.skip.Exception, match="define prediction_error"):
        suite(values=st.lists(st.integers(0, 9), max_size=5)).test_predictions_approach_the_truth()


def test_every_rule_that_a_plugin_can_break_on_a_cpu_has_a_fault():
    with defined(
        embedder=type("Both", (Restless,), {"pointwise": True}),
        packed=True,
        suggested=repr,
        compared=max,
        group=Unbiased,
        export=Exported,
        features="numbers",
    ):
        rules = rules_of(suite(processes=("fork", "spawn", "ddp")))
    assert rules == {rule for rule, _ in FAULTS.values()}


def test_a_failure_states_the_rule_and_shows_the_smallest_input():
    caught = violation(*FAULTS["nulls marked as values"])
    row = {"value": None, "hide": False, "skip": False, "cue": 0, "answer": 0}
    assert caught.table.to_pylist() == [row]
    for part in ("'specimen'", "positions_keep_their_states", "keep the state and the bits", "value: int64", repr(row)):
        assert part in str(caught)


def test_a_fault_between_rows_shrinks_to_two_rows():
    assert len(violation(*FAULTS["batch statistics"]).table) == 2


def test_the_same_seed_gives_the_same_failure_and_leaves_the_geometry_alone():
    with defined(error=diluted_error, packed=True) as extension:
        state, messages = torch.get_rng_state(), []
        for _ in range(2):
            with pytest.raises(Violation) as caught:
                suite().test_packed_equals_padded()
            messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert extension.packed
    assert torch.equal(torch.get_rng_state(), state)
