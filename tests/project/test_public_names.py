"""What is public, and what importing it costs."""

import ast
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import relflow as rf
import relflow_scoring
import relflow_tools
from relflow.structs import packages

CORE = Path(rf.__file__).parent
DATATYPES = distribution("relflow-types-builtin").entry_points.select(group="relflow.datatypes").names
CLASSES = {name.title().replace("_", "") for name in DATATYPES}

# A name may join this list. None may leave it, since programs depend on it.
PUBLIC = [
    "Address",
    "ArrowDataModule",
    "Branch",
    "Context",
    "DataError",
    "Decoded",
    "DecoderBase",
    "EmbedderBase",
    "Entries",
    "ExportBase",
    "Extension",
    "Graph",
    "Header",
    "Held",
    "Holdout",
    "LabelEmbedder",
    "LabelField",
    "Labels",
    "LinearDecoder",
    "LinearEmbedder",
    "LinearGroup",
    "Mask",
    "Metric",
    "Model",
    "ModelFileError",
    "ModelView",
    "Parcel",
    "PluginError",
    "Pointer",
    "Prediction",
    "RaggedField",
    "RelflowError",
    "RelflowWarning",
    "RequestBase",
    "Role",
    "Schema",
    "SchemaError",
    "Slots",
    "Source",
    "Strata",
    "Suggestion",
    "Summary",
    "Symbol",
    "Table",
    "TableEmbedder",
    "TableGroup",
    "TensorFieldBase",
    "TensorInput",
    "Tokens",
    "TrainingError",
    "ValueEmbedder",
    "ValueField",
    "Vocabulary",
    "choose_device",
    "datatype",
    "datatypes",
    "gather",
    "hookimpl",
    "postprocess",
    "preprocess",
    "read_header",
    "replacing",
    "run_steps",
    "signals",
    "through",
]


def test_public_names_are_pinned():
    assert rf.__all__ == PUBLIC
    assert packages.__all__ == ["Parcel", "Prediction", "TensorInput"]


def test_the_tools_public_names_are_pinned_and_resolve():
    functions = "backtest create_app draft evaluate explain export fit infer inspect load_schema monitor"
    functions += " nest predict predict_frame read_table report score serve"
    assert relflow_tools.__all__ == ["Dialect", "Limits", "RelflowClassifier", "RelflowRegressor", *functions.split()]
    assert all(callable(getattr(relflow_tools, name)) for name in relflow_tools.__all__)


def test_scorings_public_names_are_pinned():
    assert relflow_scoring.__all__ == ["DataError", "DriftWarning", "ModelFileError", "Scorer", "ScoringError"]
    methods = [name for name in vars(relflow_scoring.Scorer) if not name.startswith("_")]
    assert methods == ["load", "predict_one", "predict", "input_schema", "output_schema"]


def test_every_public_name_resolves_to_what_editors_see():
    body = ast.parse((CORE / "__init__.pyi").read_text()).body
    imports = [node for node in body if isinstance(node, ast.ImportFrom) and node.module.startswith("relflow")]
    homes = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(homes) == PUBLIC
    for name, module in homes.items():
        assert getattr(rf, name) is getattr(import_module(module), name)


def test_every_public_error_is_a_relflow_error():
    errors = [getattr(rf, name) for name in PUBLIC if name.endswith("Error")]
    assert {issubclass(error, rf.RelflowError) for error in errors} == {True}


def test_stub_lists_the_public_names_and_the_builtin_datatypes():
    body = ast.parse((CORE / "__init__.pyi").read_text()).body
    exported = [alias.asname for node in body if isinstance(node, ast.ImportFrom) for alias in node.names]
    declared = {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert sorted(filter(None, exported)) == PUBLIC
    assert declared == {*CLASSES, "__version__"}


def test_import_loads_neither_torch_nor_a_datatype():
    program = "import sys, relflow; assert 'Number' in dir(relflow); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "relflow" in loaded
    assert not {"torch", "lightning", "tensordict", "relflow_types_builtin"} & set(loaded)


def test_help_loads_no_heavy_library():
    program = "import sys; from relflow.cli.main import build; build(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "relflow_tools.cli" in loaded
    assert not {"torch", "duckdb", "fastapi", "matplotlib", "numba"} & set(loaded)


def test_neither_core_nor_the_tools_name_a_datatype_outside_the_stub():
    # "Boolean" and "number" are also plain words, so prose may use them, but not as code would.
    names = "|".join(CLASSES)
    as_code = re.compile(rf"relflow_types_builtin|\b(rf|relflow)\.({names})\b|\b({names})\(")
    found = []
    for file in (*CORE.rglob("*.py"), *Path(relflow_tools.__file__).parent.rglob("*.py")):
        source = file.read_text()
        found += [(file.name, match[0]) for match in as_code.finditer(source)]
        for node in ast.walk(ast.parse(source)):
            identifiers = {getattr(node, part, None) for part in ("id", "attr", "name")}
            found += [(file.name, name) for name in identifiers & CLASSES]
            # The tools also read files, whose cells may be "text" or "boolean".
            if isinstance(node, ast.Constant) and node.value in DATATYPES and file.is_relative_to(CORE):
                found.append((file.name, node.value))
    assert found == []
