"""What the template generates, and the example made from it, needs no built-in datatype and conforms."""

import ast
import re
import runpy
import shutil
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from cookiecutter.exceptions import FailedHookException
from cookiecutter.main import cookiecutter
from packaging.requirements import Requirement

import relflow as rf
from tests.project.environments import Environment, run

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "relflow-geo-point"
KINDS = ("money", "scalar", "vocabulary", "structured")
NAMES = (*(f"my_{kind}" for kind in KINDS), "geo_point")
PARTS = ("core", "data", "runtime", "scoring", "conformance")
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)

USE = """
import importlib.util, json, pathlib, re, sys
import lightning, torch
import relflow as rf

values = {
    "my_money": [{"amount": -3, "currency": "EUR"}, {"amount": 40.5, "currency": "JPY"}],
    "my_scalar": [-3, 40.5],
    "my_vocabulary": ["a", "b"],
    "my_structured": [{"x": 1, "y": -2}, {"x": 30, "y": 4}],
    "geo_point": [{"latitude": 49, "longitude": 2}, {"latitude": -34, "longitude": 151}],
}
rows = [{name: pair[n % 2] for name, pair in values.items()} for n in range(16)]


def trained(**loading):
    model = rf.Model.xs(batch_size=8, **{name: rf.datatype(name)(mask=True) for name in values})
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, rf.ArrowDataModule(model, rows, **loading))
    return model


model = trained()
model.save("every.relflow")
report = {
    "builtins": importlib.util.find_spec("relflow_types_builtin") is not None or hasattr(rf, "Number"),
    "files": [module.__file__ for name, module in sys.modules.items() if name.startswith("relflow")],
    "trained": model.predict(rows).to_pydict(),
    "loaded": rf.Model.load("every.relflow").predict(rows).to_pydict(),
    "spawned": trained(num_workers=1, multiprocessing_context="spawn").predict(rows).to_pydict(),
    "readme": {},
}
for readme in pathlib.Path("../packages").glob("*/README.md"):
    exec(re.search("```python(.*?)```", readme.read_text(), re.DOTALL)[1], found := {})
    report["readme"][found["model"].schema.requests["/wanted"].type] = found["predictions"]["wanted"].null_count
print(json.dumps(report))
"""


def generate(folder, **answers):
    settings = {"replay_dir": str(folder / ".replay"), "cookiecutters_dir": str(folder / ".clones")}
    template = str(ROOT / "plugins-template")
    return Path(
        cookiecutter(template, no_input=True, extra_context=answers, output_dir=folder, default_config=settings)
    )


def source_of(package):
    (source,) = package.glob("src/*/__init__.py")
    return source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("template")


@pytest.fixture(scope="module")
def packages(folder):
    generated = {f"my_{kind}": generate(folder / "packages", name=f"my_{kind}", kind=kind) for kind in KINDS}
    return {**generated, "geo_point": shutil.copytree(EXAMPLE, folder / "packages" / EXAMPLE.name)}


@pytest.fixture(scope="module")
def environment(folder, packages):
    # A plugin's own environment has none of these, and every process would take seconds to import them.
    absent = ("huggingface_hub", "matplotlib", "schemathesis", "transformers")
    environment = Environment(folder / "environment", without=absent)
    ours = (ROOT / f"relflow-{part}" for part in PARTS)
    environment.pip("wheel", "--no-deps", "--wheel-dir", folder, *ours, *packages.values())
    environment.pip("install", "--no-compile", *folder.glob("*.whl"))
    return environment


@pytest.fixture(scope="module")
def report(environment):
    return environment.report(USE)


@pytest.mark.parametrize("name", ["Money", "my-money", "2d", "money_", "core", "data", "branch"])
def test_a_name_that_cannot_work_generates_nothing(name, tmp_path, capfd):
    with pytest.raises(FailedHookException):
        generate(tmp_path, name=name)
    assert repr(name) in capfd.readouterr().err
    assert list(tmp_path.glob("relflow*")) == []


@pytest.mark.parametrize(("name", "limit"), [("my_scalar", 30), ("my_vocabulary", 50)])
def test_the_usual_datatypes_take_few_lines_of_code(packages, name, limit):
    text = source_of(packages[name]).read_text()
    code = [line for line in text.splitlines() if line.strip() and not line.strip().startswith(('"""', "#"))]
    optional = next(place for place, line in enumerate(code) if line.startswith("def suggest(")) - 1
    assert len(code[:optional]) <= limit
    export = code.index("class Export(rf.ExportBase):") - 1
    assert len(code[optional:export]) <= 7  # The two hooks for the tools.
    assert len(code[export:]) <= 9
    assert {"loss", "output", "write"} <= {getattr(node, "name", None) for node in ast.parse(text).body}


def test_generated_packages_pass_ruff_and_mypy(packages, tmp_path):
    generated = [packages[f"my_{kind}"] for kind in KINDS]
    assert "All checks passed" in run(sys.executable, "-m", "ruff", "check", "--no-cache", *generated, cwd=ROOT)
    assert "already formatted" in run(sys.executable, "-m", "ruff", "format", "--check", *generated, cwd=ROOT)
    # From the root, whose cache already holds torch. That holds only while mypy skips the same libraries.
    skipped = re.findall(r"^\[\[tool.mypy.overrides]]\n.*?\n\n", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    config = tmp_path / "pyproject.toml"
    config.write_text("".join(skipped) + (generated[0] / "pyproject.toml").read_text())
    files = (*map(source_of, generated), generated[0] / "noxfile.py")
    settings = ("--config-file", config)
    assert "no issues found in 5 source files" in run(sys.executable, "-m", "mypy", *settings, *files, cwd=ROOT)


@pytest.mark.parametrize("name", NAMES)
def test_wheel_is_typed_and_requires_core_by_its_own_name(folder, environment, name):
    (wheel,) = folder.glob(f"relflow_{name}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert f"relflow_{name}/py.typed" in archive.namelist()
        metadata = message_from_bytes(archive.read(f"relflow_{name}-0.1.0.dist-info/METADATA"))
    required = list(map(Requirement, metadata.get_all("Requires-Dist")))
    assert {each.name for each in required} == {"relflow-core", "relflow-conformance"}
    assert [(each.name, each.extras) for each in required if each.marker is None] == [("relflow-core", {"torch"})]


def test_a_plugin_that_asks_for_cores_former_extras_still_installs(environment):
    environment.pip("install", "--dry-run", "relflow-core[export,testing]", "relflow-scoring", "pytest")


def test_every_package_passes_its_own_tests(folder, environment, packages):
    results = folder / "results.xml"
    tests = (package / "tests" for package in packages.values())
    run(environment.python, "-m", "pytest", "--rootdir", folder, f"--junitxml={results}", *tests, cwd=folder)
    cases = list(ElementTree.parse(results).iter("testcase"))
    suites = {case.get("classname").rpartition(".")[2] for case in cases}
    assert suites == {*(f"TestMy{kind.title()}" for kind in KINDS), "TestGeoPoint", "test_geo_point"}
    assert [case.get("name") for case in cases].count("test_exported_equals_eager") == len(NAMES)
    assert [case.get("name") for case in cases if case.find("skipped") is not None] == []


def test_plugins_train_without_the_built_in_datatypes(environment, report):
    assert not report["builtins"]
    assert all(Path(file).is_relative_to(environment.packages) for file in report["files"])
    assert {name: len(column) for name, column in report["trained"].items()} == dict.fromkeys(NAMES, 16)


def test_a_loaded_model_predicts_as_the_saved_one_did(report):
    assert report["loaded"] == report["trained"]


def test_an_installed_plugin_works_in_a_spawned_worker(report):
    assert report["spawned"] == report["trained"]


def test_every_readme_example_runs(report):
    assert report["readme"] == dict.fromkeys(NAMES, 0)


def test_a_model_whose_plugin_is_missing_names_the_distribution(environment, report):
    with pytest.raises(rf.PluginError, match=r"/my_money: .*Install relflow-my-money\."):
        rf.Model.load(environment.folder / "every.relflow")


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("relflow-core/", ROOT.resolve().as_uri() + "/relflow-{}"),
        ("git+file:///core#subdirectory=relflow-core", "git+file:///core#subdirectory=relflow-{}"),
        ("file:///dist/relflow_core-0.1.0-py3-none-any.whl", "file:///dist/relflow_{}-0.1.0-py3-none-any.whl"),
    ],
    ids=["path", "url", "wheel"],
)
def test_the_noxfile_has_one_session_which_installs_relflow_first_from_where_it_is_told(
    packages, given, url, monkeypatch
):
    sessions = []
    monkeypatch.setitem(sys.modules, "nox", Mock(session=sessions.append))
    session = Mock(posargs=[given], invoked_from=ROOT)
    runpy.run_path(str(packages["my_scalar"] / "noxfile.py"))
    (check,) = sessions
    check(session)
    installed = [call.args for call in session.install.call_args_list]
    ours = tuple(f"relflow-{part} @ {url.format(part)}" for part in PARTS)
    assert installed == [ours, ("--editable", ".[test]", "mypy", "ruff")]
    assert {call.args[0] for call in session.run.call_args_list} == {"python", "ruff", "mypy"}


def test_the_default_is_money_with_a_vocabulary_of_its_own(tmp_path):
    package = generate(tmp_path)
    assert package.name == "relflow-money"
    assert "rf.Vocabulary()" in source_of(package).read_text()


def test_the_example_keeps_the_packaging_of_the_template(tmp_path):
    generated = generate(tmp_path, name="geo_point", kind="structured")
    for name in ("pyproject.toml", "noxfile.py"):
        assert (EXAMPLE / name).read_text() == (generated / name).read_text()


def test_the_tutorial_shows_the_whole_example():
    blocks = BLOCK.findall((ROOT / "docs" / "plugins" / "tutorial.md").read_text(encoding="utf-8"))
    assert "\n\n".join(blocks).startswith(source_of(EXAMPLE).read_text())
