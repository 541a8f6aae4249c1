"""What an author declares, and which rules follow from it."""

import subprocess
import sys

import pytest
from hypothesis import strategies as st

import relflow as rf
import relflow.testing
from relflow_conformance.cases import SHAPES
from tests.conformance.specimen import Exported, defined, rules_of, suite

FOR_TARGETS = {
    "target_is_predicted_without_its_source",
    "losses_are_finite",
    "metrics_are_finite_or_absent",
    "predictions_approach_the_truth",
    "loss_reads_only_selected_targets",
    "weights_equal_repeated_rows",
    "loss_falls_when_an_input_tells_the_value",
}


def passed(tests):
    rules = rules_of(tests)
    for rule in sorted(rules):
        try:
            getattr(tests, f"test_{rule}")()
        except pytest.skip.Exception as skip:
            pytest.fail(f"{rule} was skipped: {skip}")
    return rules


def test_public_names_are_pinned():
    assert relflow.testing.__all__ == ["Conformance", "Violation"]


def test_a_correct_unpacked_datatype_keeps_every_rule():
    with defined(export=Exported):
        rules = passed(suite())
    assert rules >= {*FOR_TARGETS, "forked_workers_change_nothing", "exported_equals_eager"}
    assert not rules & {"packed_equals_padded", "growth_keeps_what_was_learned", "ranks_learn_the_same_state"}


def test_an_input_only_datatype_with_a_companion_keeps_the_rules_that_apply():
    with defined(decoder=None, packed=True):
        rules = passed(suite(companions={"base": ("specimen", {"unit": 2.0}, st.floats(0, 5))}, processes=()))
    assert rules >= {"input_only_datatype_is_refused_as_a_target", "packed_equals_padded"}
    assert not rules & {*FOR_TARGETS, "forked_workers_change_nothing", "exported_equals_eager"}


def test_an_export_without_write_is_checked_as_an_input():
    with defined(export=type("Reading", (Exported,), {"write": rf.ExportBase.write})):
        suite().test_exported_equals_eager()
    wrong = {"write": rf.ExportBase.write, "embed": lambda self, source: -Exported.embed(self, source)}
    with defined(export=type("Wrong", (Exported,), wrong)), pytest.raises(AssertionError, match="As an input"):
        suite().test_exported_equals_eager()


def test_an_export_may_refuse_only_an_option_that_it_names():
    class Refusing(Exported):
        def __init__(self, module, address):
            raise rf.SchemaError(f"{address}: unit= cannot be exported.")

    with defined(export=Refusing):
        suite(options={"unit": 2.0}).test_exported_equals_eager()
        with pytest.raises(AssertionError, match="SchemaError: /value: unit="):
            suite().test_exported_equals_eager()


def test_an_export_that_cannot_be_checked_names_what_to_install(monkeypatch):
    monkeypatch.setattr("relflow_conformance.rules.export.entry_points", lambda **_: ())
    monkeypatch.setitem(sys.modules, "onnx", None)
    message = r"Install relflow-runtime\[export\] and relflow-scoring\."
    with defined(export=Exported), pytest.raises(rf.PluginError, match=message):
        suite().test_exported_equals_eager()


def test_the_seed_decides_the_drawn_nestings():
    with defined():
        first, again, other = ([case.shape for case in suite(seed=seed)._subject.cases] for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) > len(SHAPES)


def test_a_subclass_drops_the_rules_that_it_does_not_claim():
    with defined():
        narrower = type("TestNarrower", (type(suite(processes=("ddp",))),), {"processes": ()})
        assert rules_of(narrower) == rules_of(suite(processes=()))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"datatype": None}, "names no datatype"),
        ({"datatype": "specimens"}, "No datatype is called 'specimens'"),
        ({"values": [1, 2]}, "not a Hypothesis strategy"),
        ({"values": st.just(1)}, "fewer than two values"),
        ({"processes": "fork"}, "processes is 'fork'. Give a tuple"),
        ({"devices": ("gpu",)}, "devices is .*cuda"),
        ({"prediction_error": 0.5}, "prediction_error is not a method"),
        ({"comparable": "no"}, "comparable is 'no'"),
        ({"ranks_timeout": 0}, "ranks_timeout is 0"),
        ({"companions": {"answer": ("specimen", {}, st.integers())}}, "'answer'.*Rename it"),
    ],
)
def test_a_wrong_declaration_is_refused_with_the_fix(declared, message):
    with defined(), pytest.raises(rf.PluginError, match=message):
        suite(**declared).test_schema_survives_a_round_trip()


def test_importing_without_the_suite_names_what_to_install():
    program = "import sys; sys.modules['relflow_conformance'] = None; import relflow.testing"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "needs relflow_conformance. Install relflow-conformance" in result.stderr
