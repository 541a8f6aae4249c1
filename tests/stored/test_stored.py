"""Files that earlier releases wrote. They are never regenerated: a new format adds a folder."""

import json
import shutil
from pathlib import Path

import pytest

import relflow as rf
from relflow_scoring import Scorer
from tests.core.masking.models import close

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_model_predicts_as_it_did(folder):
    predicted = rf.Model.load(folder / "model.relflow").predict(stored(folder, "rows")[:3])
    assert predicted.to_pylist() == close(stored(folder, "predicted"))


def test_the_stored_blend_has_every_kind_of_member():
    members = rf.read_header(Path(__file__).parent / "format-4" / "model.relflow").members
    assert set(members) == {"/category", "/boolean", "/amount"}
    kinds = ["network", "boosted trees", "randomised trees", "linear model", "label counts"]
    assert all([name for name, share in own["weights"].items() if share] == kinds for own in members.values())


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("exported-*")), ids=lambda folder: folder.name)
def test_a_stored_export_and_its_model_predict_as_they_did(folder):
    rows, expected = stored(folder, "rows"), close(stored(folder, "predicted"))
    assert Scorer.load(folder / "model.onnx").predict(rows) == expected
    assert rf.Model.load(folder / "model.relflow").predict(rows).to_pylist() == expected


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_checkpoint_resumes(folder, tmp_path):
    checkpoint = shutil.copy(folder / "last.ckpt", tmp_path)
    model = rf.Model.load_from_checkpoint(checkpoint)
    model.fit(stored(folder, "rows"), None, resume=checkpoint, max_epochs=3, enable_progress_bar=False)
    assert len(model.history) == 3
    assert rf.Category.counts(model, "/category") == {"a": 12, "b": 12}
