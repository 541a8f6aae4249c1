"""Each documented way to install gives a package that works away from the checkout."""

import shutil
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import relflow as rf
from tests.project.environments import Environment, run
from tests.scoring.agreement import close, taught

ROOT = Path(__file__).parents[2]
FOLDERS = [
    requirement.partition("{root:uri}/")[2]
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
]

TRAIN = """
import json, sys
import relflow as rf

rows = [{"lines": [{"sku": "ab"[n % 2], "price": n}], "sold": n % 2 == 0} for n in range(20)]
model = rf.Model.xs(lines=rf.Branch(length=2, sku=rf.Category, price=rf.Number), sold=rf.Boolean(mask=True))
model.fit(rows, max_epochs=1).save("model.relflow")
predicted = rf.Model.load("model.relflow").predict(rows)
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("relflow")]
print(json.dumps({"rows": len(predicted), "files": files}))
"""


def assert_trains(environment):
    report = environment.report(TRAIN)
    assert report["rows"] == 20
    assert any("relflow_types_builtin" in file for file in report["files"])
    assert all(Path(file).is_relative_to(environment.packages) for file in report["files"])


def copy_checkout(destination):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, destination / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, destination)
    return destination


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "checkout")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The wheel of each distribution, and of the suite, by name."""
    folder = tmp_path_factory.mktemp("wheels")
    checkout = copy_checkout(folder / "checkout")
    sources = [".", *(f"./{name}" for name in FOLDERS)]
    Environment(folder / "environment").pip("wheel", "--no-deps", "--wheel-dir", folder, *sources, cwd=checkout)
    shutil.rmtree(checkout)
    built = {canonicalize_name(wheel.name.split("-")[0]): wheel for wheel in folder.glob("*.whl")}
    assert built.keys() == {"relflow-suite", *FOLDERS}
    return built


def member(wheel, ending):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(ending))
        return archive.read(name)


def test_install_from_a_checkout_works_without_it(environment, checkout):
    environment.pip("install", ".", cwd=checkout)
    shutil.rmtree(checkout)
    assert_trains(environment)


def test_install_from_a_git_url_works_without_the_repository(environment, checkout):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--message", "Everything")):
        run("git", *command, cwd=checkout)
    environment.pip("install", f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    assert_trains(environment)


def test_install_from_wheels_works(environment, wheels):
    environment.pip("install", *(wheels[name] for name in FOLDERS))
    assert_trains(environment)


def test_core_alone_imports_and_has_no_datatype(environment, wheels):
    environment.pip("install", wheels["relflow-core"])
    file, has_model, has_number = environment.report(
        "import json, relflow as rf; print(json.dumps([rf.__file__, hasattr(rf, 'Model'), hasattr(rf, 'Number')]))"
    )
    assert Path(file).is_relative_to(environment.packages)
    assert has_model
    assert not has_number


def test_scoring_alone_scores_and_needs_only_numpy_and_onnxruntime(environment, wheels):
    declared = message_from_bytes(member(wheels["relflow-scoring"], "/METADATA")).get_all("Requires-Dist")
    assert {each.name for each in map(Requirement, declared) if not each.marker} == {"numpy", "onnxruntime"}
    model = taught([{"x": 1.0}, {"x": 2.0}], x=rf.Number)
    (environment.folder / "model.onnx").write_bytes(model.to_onnx())
    environment.pip("install", wheels["relflow-scoring"])
    file, answer = environment.report(
        "import json, sys; sys.modules.update(torch=None, pyarrow=None); import relflow_scoring as s; "
        "print(json.dumps([s.__file__, s.Scorer.load('model.onnx').predict([{'x': 3}])]))"
    )
    assert Path(file).is_relative_to(environment.packages)
    assert close(answer, model.predict([{"x": 3}], warn=False).to_pylist())


def test_nothing_requires_the_unrelated_distribution_called_relflow(wheels):
    for wheel in wheels.values():
        requirements = message_from_bytes(member(wheel, "/METADATA")).get_all("Requires-Dist")
        assert "relflow" not in {canonicalize_name(Requirement(text).name) for text in requirements}


def test_every_wheel_carries_the_licence(wheels):
    for wheel in wheels.values():
        assert member(wheel, "/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_every_package_declares_its_types(wheels):
    for name in FOLDERS:
        assert member(wheels[name], "/py.typed") == b""
