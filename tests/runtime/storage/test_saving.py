import copy
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch

import relflow as rf
from tests.runtime.records import customers, differing, fitted, snapshot, tiny


@pytest.fixture(scope="module")
def model():
    return fitted(tiny(orders=rf.Branch(length=8, sku=rf.Category(mask=True), price=rf.Number)), customers(), 0.2)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.relflow")
    return tmp_path / "model.relflow"


def reloaded(model, folder):
    model.save(folder / "copy")
    return rf.Model.load(folder / "copy")


COPIES = {
    "file": reloaded,
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_predicts_the_same_and_then_grows_on_its_own(model, way, tmp_path):
    before, twin = snapshot(model), COPIES[way](model, tmp_path)
    assert twin.predict(customers(8, 1)) == model.predict(customers(8, 1))
    assert (twin.history, str(twin)) == (model.history, str(model))
    fitted(twin, customers(prefix="new"))
    assert twin.embedder("/orders/sku").table.size == twin.decoder("/orders/sku").table.size == 12
    assert differing(snapshot(model), before) == []


def test_an_untrained_model_trains_the_same_after_loading(tmp_path):
    first, second = fitted(reloaded(tiny(), tmp_path), customers()), fitted(tiny(), customers())
    assert differing(snapshot(first), snapshot(second)) == []


def test_the_file_holds_resolved_json_and_safetensors(model, path):
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["model.json", "state.safetensors"]
        header, state = (
            json.loads(archive.read("model.json")),
            safetensors.torch.load(archive.read("state.safetensors")),
        )
    assert differing(state, model.state_dict()) == []
    assert (header["format"], header["schema"]["n_layers"], header["history"]) == (4, 0, model.history)
    assert header["schema"]["fields"]["orders"]["overflow"] == "tail"
    assert header["fields"]["/orders/sku"] == {
        "distribution": "relflow-types-builtin",
        "version": 2,
        "source": "string",
    }


def test_awkward_names_work_in_output_and_saved_models(tmp_path):
    names = ["unit price", "a.b", "a~2b", "a/b", "größe", "length", "type", "training"]
    rows = [{**dict.fromkeys(names, f"v{n % 2}"), "x": n} for n in range(8)]
    model = rf.Model.xs(d_model=8, x=rf.Number, fields={name: rf.Category(mask=True) for name in names})
    output = fitted(model, rows).predict(rows)
    assert output.column_names == names
    assert reloaded(model, tmp_path).predict(rows) == output


def test_zeroed_or_cut_files_are_reported_as_damaged(path):
    whole = path.read_bytes()
    starts = [len(whole) // 2, *range(0, len(whole), 4096)]
    cases = [whole[:start] + bytes(len(whole[start : start + 4096])) + whole[start + 4096 :] for start in starts]
    cases += [whole[:size] for size in (0, 3, len(whole) // 2, len(whole) - 1)]
    for case in filter(whole.__ne__, cases):
        path.write_bytes(case)
        with pytest.raises(rf.ModelFileError, match="is damaged"):
            rf.Model.load(path)


def test_a_changed_byte_is_either_noticed_or_harmless(model, path):
    whole, random, outcomes = path.read_bytes(), np.random.default_rng(0), set()
    for place in [*range(40), *range(len(whole) - 145, len(whole))]:
        changed = bytearray(whole)
        changed[place] ^= int(random.integers(1, 256))
        path.write_bytes(changed)
        try:
            outcomes.add(tuple(differing(rf.Model.load(path).state_dict(), model.state_dict())))
        except rf.ModelFileError:
            outcomes.add("noticed")
    assert outcomes == {(), "noticed"}


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        header, state = json.loads(archive.read("model.json")), archive.read("state.safetensors")
    change(header)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", json.dumps(header))
        archive.writestr("state.safetensors", state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(format=5), "format 5.*up to 4"),
        (lambda header: header["fields"]["/age"].update(version=7), "/age.*version 7.*version 3"),
        (lambda header: header["schema"]["fields"]["age"].update(type="absent"), "Install relflow-types-builtin"),
        (lambda header: header["schema"].update(d_model=32), "is damaged"),
        (lambda header: header["schema"].update(fields=[]), "is damaged"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(path, change, message):
    rewrite(path, change)
    with pytest.raises(rf.RelflowError, match=message):
        rf.Model.load(path)


def test_a_failed_save_leaves_the_previous_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rf.ModelFileError, match="No space left"):
        tiny().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["absent/model", ".", ""])
def test_a_path_that_is_no_file_is_refused(model, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rf.ModelFileError, match="cannot be written"):
        model.save(name)
    with pytest.raises(rf.ModelFileError, match="is not a file"):
        rf.Model.load(name)


def test_a_name_as_long_as_the_file_system_allows_can_be_saved(model, tmp_path):
    model.save(tmp_path / ("m" * 250))
    assert rf.Model.load(tmp_path / ("m" * 250)).history == model.history
