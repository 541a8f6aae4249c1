"""A saved model describes itself to a reader without torch."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import relflow as rf
import relflow_tools
from tests.runtime.records import customers, fitted, tiny
from tests.runtime.storage.test_saving import rewrite

STORED = sorted((Path(__file__).parents[2] / "stored").glob("*/model.relflow"))


@pytest.fixture(scope="module")
def model():
    table = pa.Table.from_pylist(customers()).append_column("shop", pa.array(["a", "b"] * 24).dictionary_encode())
    return fitted(tiny(shop=rf.Category), table, 0.2, preprocess=rf.preprocess(lambda table: table, name="tidy"))


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.relflow")
    return tmp_path / "model.relflow"


def test_the_header_says_what_the_loaded_model_does(path):
    header, loaded = rf.read_header(path), rf.Model.load(path)
    assert (header.description, header.targets, header.preprocess) == (str(loaded), ("/churns",), ("tidy",))
    assert header.columns == {column.name: str(column.type) for column in loaded.input_schema()}
    assert (header.schema, header.history) == (json.loads(loaded.schema.to_json()), loaded.history)


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.parent.name)
def test_inspecting_a_file_of_any_format_is_inspecting_its_model(file):
    found = relflow_tools.inspect(file)
    # A header is shown as it was written, without the defaults of options that its datatypes have gained since.
    found["schema"] = json.loads(rf.Schema(**found["schema"]).to_json())
    assert json.dumps(found) == json.dumps(relflow_tools.inspect(rf.Model.load(file)))


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_inspect_command_does_not_import_torch(path, flags):
    program = (
        "import sys; from relflow.cli.main import build; build()(sys.argv[1:], standalone_mode=False); "
        "assert not {'torch', 'lightning', 'relflow_types_builtin'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, "inspect", path, *flags]
    assert "churns: Boolean" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_damage_anywhere_in_the_file_is_reported(path):
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (100, len(whole) - 1000)]
    for case in (*flipped, whole[: len(whole) // 2], b""):
        path.write_bytes(case)
        with pytest.raises(rf.ModelFileError, match="is damaged"):
            rf.read_header(path)
    with pytest.raises(rf.ModelFileError, match="is not a file"):
        rf.read_header(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda header: header.update(format=99), "format 99"), (lambda header: header.pop("columns"), "is damaged")],
)
def test_a_header_that_cannot_be_understood_is_refused(path, change, message):
    rewrite(path, change)
    with pytest.raises(rf.ModelFileError, match=message):
        rf.read_header(path)
