"""Members in a copy, in a file, and in a file that is damaged."""

import copy
import json
import pickle
import subprocess
import sys
from functools import partial

import pytest
import safetensors.torch
import torch

import relflow as rf
from relflow_runtime.storage import archive
from tests.core.masking.models import close
from tests.runtime.blend.shoppers import TEST, of_three_targets, written

WITHOUT_LEARNERS = """
import json, sys
blocked = "lightgbm", "sklearn", "scipy"
sys.modules.update(dict.fromkeys([*blocked, *(name for name in sys.modules if name.startswith(blocked))]))
import relflow as rf
print(json.dumps(rf.Model.load(sys.argv[1]).predict(json.load(sys.stdin)).to_pylist()))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "m.relflow"
    of_three_targets().save(path)
    return path


def test_a_copy_a_pickle_and_a_file_hold_the_whole_blend(saved):
    model = of_three_targets()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), rf.Model.load(saved)):
        assert (other.members, written(other)) == (model.members, written(model))
    assert (rf.read_header(saved).members, rf.read_header(saved).description) == (model.members, str(model))


def test_predicting_needs_none_of_the_libraries_that_fitted_the_members(saved):
    command = [sys.executable, "-c", WITHOUT_LEARNERS, saved]
    done = subprocess.run(command, input=json.dumps(TEST), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == close(written(of_three_targets()))


def target(layout):
    return layout["targets"]["/churns"]


def member(kind, layout):
    members = (each for own in layout["targets"].values() for each in own["members"].values())
    return next(each for each in members if each["$type"] == kind)


forest, linear = partial(member, "Forest"), partial(member, "Linear")


def filled(name, value, of=forest):
    return lambda layout, state: state[f"blend.{of(layout)[name]['$tensor']}"].fill_(value)


def swapped(layout, _):
    own = linear(layout)
    own.update(weights=own["scales"], scales=own["weights"])


DAMAGE = {
    "another class": lambda layout, _: layout.update({"$type": "os.system"}),
    "a tensor that is missing": lambda layout, _: forest(layout).update(leaves={"$tensor": 10**6}),
    "a tensor many times": lambda layout, _: layout.update(fields=[forest(layout)["leaves"]] * 1000),
    "text for a tensor": lambda layout, _: forest(layout).update(leaves="many"),
    "no outputs": lambda layout, _: forest(layout).update(outputs=0),
    "a loop of splits": filled("children", 0),
    "a leaf out of bounds": filled("children", -100),
    "a feature out of bounds": filled("features", 10**6),
    "NaN in a leaf": filled("leaves", torch.nan),
    "a linear input out of bounds": filled("features", -1, linear),
    "a linear weight of NaN": filled("weights", torch.nan, linear),
    "a deviation of zero": filled("scales", 0, linear),
    "an endless bend": lambda layout, _: linear(layout).update(bend=torch.inf),
    "tensors of other shapes": swapped,
    "a weight of NaN": lambda layout, _: target(layout)["weights"].update(network=torch.nan),
    "another task": lambda layout, _: target(layout).update(task="number"),
    "other fields": lambda layout, _: layout.update(fields=["/"]),
    "no codes": lambda layout, _: layout.update(codes={}),
    "endless labels": lambda layout, _: layout["plan"]["lists"][0].update(known=[10**12], kinds=[0]),
    "endless windows": lambda layout, _: layout["plan"]["lists"][0].update(windows=[1] * 10**4),
    "no validation": lambda layout, _: layout.update(validation={at: {} for at in layout["validation"]}),
}


@pytest.mark.parametrize("damage", [*DAMAGE, b"", b"null", b"[" * 10**5], ids=lambda each: str(each)[:30])
def test_a_damaged_layout_is_refused_when_it_is_loaded(saved, tmp_path, damage):
    header, tensors = archive.read(saved)
    state, text = safetensors.torch.load(tensors), damage
    if damage in DAMAGE:
        layout = json.loads(state["blend.layout"].numpy().tobytes())
        DAMAGE[damage](layout, state)
        text = json.dumps(layout).encode()
    state["blend.layout"] = torch.tensor(list(text), dtype=torch.uint8)
    archive.write(tmp_path / "damaged", header.decode(), safetensors.torch.save(state))
    with pytest.raises(rf.ModelFileError, match="damaged is damaged"):
        rf.Model.load(tmp_path / "damaged")


def test_a_header_with_malformed_members_is_refused(saved, tmp_path):
    header, tensors = archive.read(saved)
    archive.write(tmp_path / "damaged", json.dumps(json.loads(header) | {"members": {"/churns": {}}}), tensors)
    with pytest.raises(rf.ModelFileError, match="damaged is damaged"):
        rf.read_header(tmp_path / "damaged")
