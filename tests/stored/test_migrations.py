"""A stored model opens whole: what is in use, what is shelved, and a checkpoint's best state."""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import relflow as rf
from tests.core.masking.models import close
from tests.runtime.records import differing, fitted

STORED = Path(__file__).parent
#: Written in format 2, with /orders/price and /q inactive, and the decoder of /spend shelved.
SHELVED = STORED / "shelved-2"
ROWS = json.loads((SHELVED / "rows.json").read_text())
LATER = (".strength", ".normalizes", ".curved", ".skewed", ".waves.gains", ".waves.sample")


def restored(model):
    return model.update("/spend", mask=True).update(["/orders/price", "/q"], active=True)


def without_later_tensors(state):
    return {key: tensor for key, tensor in state.items() if not key.endswith(LATER)}


def switched_off(state):
    """The state with the values under which a model computes what one of format 1 did."""
    expected = dict(state)
    for key, tensor in state.items():
        gain = 0.2 if "/orders/" in key else 4.0
        for ending, value in zip(LATER, (1.0, True, False, False, gain, 0.0), strict=True):
            if key.endswith(ending):
                expected[key] = torch.full_like(tensor, value)
    return expected


def test_shelved_parts_of_an_earlier_version_return_as_they_were():
    predicted = restored(rf.Model.load(SHELVED / "model.relflow")).predict(ROWS[:3])
    assert predicted.to_pylist() == close(json.loads((SHELVED / "predicted.json").read_text()))


@pytest.mark.parametrize("format_", [1, 2])
def test_tensors_that_a_file_lacks_are_filled_in_on_the_shelf_too(format_, tmp_path):
    with zipfile.ZipFile(SHELVED / "model.relflow") as archive:
        header, state = json.loads(archive.read("model.json")), archive.read("state.safetensors")
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("model.json", json.dumps({**header, "format": format_}))
        archive.writestr(
            "state.safetensors", safetensors.torch.save(without_later_tensors(safetensors.torch.load(state)))
        )
    expected = switched_off(restored(rf.Model.load(SHELVED / "model.relflow")).state_dict())
    assert differing(restored(rf.Model.load(tmp_path / "model")).state_dict(), expected) == []


def test_a_resumed_fit_can_end_with_the_best_state_of_an_earlier_format(tmp_path):
    checkpoint = torch.load(SHELVED / "last.ckpt", weights_only=True)
    stopping = checkpoint["callbacks"]["Keeper"]
    expected = rf.Model.load(SHELVED / "model.relflow")
    best = switched_off(stopping["best_state"])
    expected.load_state_dict(expected.state_dict() | {key: best[key] for key in best if not key.endswith(".version")})
    stopping.update(best_state=without_later_tensors(stopping["best_state"]), best_loss=-1.0)
    checkpoint["state_dict"] = without_later_tensors(checkpoint["state_dict"])
    torch.save(checkpoint, tmp_path / "last.ckpt")

    model = fitted(rf.Model(expected.schema), ROWS, 0.3, resume=tmp_path, max_epochs=3)
    assert len(model.history) == 4
    changed = differing(restored(model).state_dict(), restored(expected).state_dict())
    assert [key for key in changed if not key.startswith("network./churns.decoder.")] == []  # which is calibrated
