"""A file is trusted with nothing, and what is not an exported model is refused with a remedy."""

import hashlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import external_data_helper, numpy_helper

import relflow as rf
from relflow_runtime.onnx.file import with_checksum
from relflow_scoring import DataError, ModelFileError, Scorer
from tests.scoring.agreement import taught

ROWS = [{"lines": [{"sku": sku, "size": 2.0}], "next": sku} for sku in "ab"]


@pytest.fixture(scope="module")
def content():
    lines = rf.Branch(length=2, sku=rf.Category, size=rf.Number)
    return taught(ROWS * 4, lines=lines, next=rf.Category(mask=True, topk=2)).to_onnx()


def manifest_of(content):
    return json.loads(onnx.load_from_string(content).metadata_props[0].value)


def unchecked(content):
    file = onnx.load_from_string(content)
    assert file.metadata_props.pop().key == "relflow_sha256"
    return file


def described(content, text):
    file = unchecked(content)
    onnx.helper.set_model_props(file, {} if text is None else {"relflow": text})
    return with_checksum(file.SerializeToString())


def test_a_path_and_bytes_give_the_same_model(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    scorer = Scorer.load(tmp_path / "model.onnx")
    assert scorer.identity == hashlib.sha256(content).hexdigest()
    assert scorer.predict(ROWS) == Scorer.load(content).predict(ROWS)


@pytest.mark.parametrize("load", [rf.Model.load, rf.Model.load_from_checkpoint, rf.read_header])
def test_what_opens_a_saved_model_names_the_scorer_for_an_exported_one(content, tmp_path, load):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(rf.ModelFileError, match=r"model is an exported model.*Scorer\.load"):
        load(tmp_path / "model")


def test_what_is_no_exported_model_is_refused_with_a_remedy(content, tmp_path):
    saved = Path(__file__).parents[1] / "stored" / "format-3" / "model.relflow"
    newer = json.dumps(manifest_of(content) | {"format": 3, "root": None})
    for source, remedy in [
        (tmp_path / "absent.onnx", "absent.onnx cannot be read.*Check the path"),
        (tmp_path, "Check the path"),
        (saved, "model.relflow is not an ONNX file.*relflow export"),
        (b"", "relflow export"),
        (content[: len(content) // 2], "relflow export"),
        (described(content, None), "not relflow's"),
        (described(content, newer), "format 3.*Upgrade relflow-scoring"),
        (described(content, "{"), "damaged.*Export the model again"),
        (described(content, "[" * 100_000), "damaged.*Export the model again"),
    ]:
        with pytest.raises(ModelFileError, match=remedy):
            Scorer.load(source)


def test_a_file_is_refused_whichever_bit_flips(content):
    version = content.index(b'"format":2') + len('"format":')
    # Each bit of the format's number and of the checksum's framing, and bits at random elsewhere.
    bits = [8 * at + bit for at in (0, version, *range(len(content) - 86, len(content) - 62)) for bit in range(8)]
    for bit in [*bits, *np.random.default_rng(0).integers(8 * len(content), size=200)]:
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ModelFileError):
            Scorer.load(bytes(damaged))
    for changed in (unchecked(content).SerializeToString(), content.replace(b'"format":2', b'"format":1')):
        with pytest.raises(ModelFileError, match=r"damaged.*checksum"):
            Scorer.load(changed)


def test_an_operator_that_is_not_built_in_is_refused(content):
    file = unchecked(content)
    file.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))
    file.graph.node[-1].domain, file.graph.node[-1].op_type = "ai.onnx.contrib", "PyOp"
    with pytest.raises(ModelFileError, match="PyOp"):
        Scorer.load(with_checksum(file.SerializeToString()))


@pytest.mark.parametrize("location", ["weights.bin", "{folder}/weights.bin", "../..{folder}/weights.bin"])
@pytest.mark.parametrize("constant", [False, True], ids=["initializer", "node"])
def test_weights_are_never_read_from_another_file(content, tmp_path, monkeypatch, location, constant):
    monkeypatch.chdir(tmp_path)
    file = unchecked(content)
    tensor = max(file.graph.initializer, key=lambda each: len(each.raw_data))
    (tmp_path / "weights.bin").write_bytes(np.ascontiguousarray(numpy_helper.to_array(tensor)).tobytes())
    external_data_helper.set_external_data(tensor, location.format(folder=tmp_path))
    tensor.ClearField("raw_data")
    if constant:
        file.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        file.graph.initializer.remove(tensor)
    (tmp_path / "model.onnx").write_bytes(with_checksum(file.SerializeToString()))
    with pytest.raises(ModelFileError):
        Scorer.load("model.onnx")


def test_a_file_cannot_set_the_runtimes_options(content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = unchecked(content)
    file.metadata_props.add(key="ort_config", value=json.dumps({"session_options": {"enable_profiling": 1}}))
    Scorer.load(with_checksum(file.SerializeToString())).predict(ROWS)
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    with pytest.raises(ModelFileError, match="Unset ORT_LOAD_CONFIG_FROM_MODEL"):
        Scorer.load(with_checksum(file.SerializeToString()))
    assert list(tmp_path.iterdir()) == []


def places(document):
    for key, value in list(document.items() if isinstance(document, dict) else enumerate(document)):
        yield document, key
        if isinstance(value, dict | list):
            yield from places(value)


def test_a_file_of_branches_over_64_deep_is_refused(content):
    manifest = manifest_of(content)
    branch = next(field for field in manifest["root"]["fields"] if "fields" in field)
    for _ in range(64):
        branch["fields"] = [dict(branch)]
    with pytest.raises(ModelFileError, match="more than 64 deep"):
        Scorer.load(described(content, json.dumps(manifest)))


def test_no_damage_to_the_manifest_gives_an_error_of_another_kind(content):
    manifest, random, refused = manifest_of(content), np.random.default_rng(0), 0
    spots = list(places({"": [manifest["root"], manifest["vocabularies"]]}))
    spots = [spots[at] for at in random.permutation(len(spots))[:60]] + [(manifest, key) for key in manifest]
    for holder, key in spots:
        before, holder[key] = holder[key], [None, -1, 10**30, "x", [], {}, [[]], True][random.integers(8)]
        try:
            Scorer.load(described(content, json.dumps(manifest))).predict(ROWS)
        except (ModelFileError, DataError):
            refused += 1
        holder[key] = before
    assert refused > len(spots) / 2
