"""Each documented way to install gives a package that works away from the checkout."""

import json
import re
import shutil
import subprocess
import tomllib
import zipfile
from contextlib import chdir
from email import message_from_bytes
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import relflow as rf
from examples import shop
from tests.project.environments import Environment, attempt, run, variables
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
    # It is only an extra, which torchmetrics would take a second to import.
    return Environment(tmp_path / "environment", without=("transformers",))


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


def without_torch(folder, wheels, *parts):
    environment = Environment(folder, without=("torch", "functorch", "tensordict", "lightning", "pytorch_lightning"))
    environment.pip("install", *(wheels[f"relflow-{part}"] for part in parts))
    assert "No module named 'torch'" in attempt(environment.python, "-c", "import torch", cwd=folder).stderr
    return environment


def test_core_alone_has_schemas_and_no_datatype_and_says_what_a_model_needs(tmp_path, wheels):
    core = without_torch(tmp_path, wheels, "core")
    file, has_schema, has_number = core.report(
        "import json, relflow as rf; print(json.dumps([rf.__file__, hasattr(rf, 'Schema'), hasattr(rf, 'Number')]))"
    )
    assert Path(file).is_relative_to(core.packages)
    assert has_schema
    assert not has_number
    assert "Install relflow-runtime" in attempt(core.python, "-c", "import relflow; relflow.Model", cwd=tmp_path).stderr


def test_embeddings_train_without_torch(tmp_path, wheels):
    relflow = without_torch(tmp_path, wheels, "core", "data", "embed").relflow
    baskets = [["tea", "milk", "sugar"], ["nail", "hammer", "saw"], ["pen", "ink", "paper"]] * 200
    lines = (f"{number},{item}\n" for number, basket in enumerate(baskets) for item in basket)
    (tmp_path / "sales.csv").write_text("basket,item\n" + "".join(lines))
    flags = ("--group", "basket", "--column", "item", "--dim", "16", "--out", "items")
    run(relflow, "embed", "fit", "sales.csv", *flags, cwd=tmp_path)
    nearest = run(relflow, "embed", "neighbors", "items/vectors.parquet", "tea", "--top", "2", cwd=tmp_path)
    assert {row["token"] for row in json.loads(nearest)} == {"milk", "sugar"}


@pytest.fixture(scope="module")
def tools(tmp_path_factory, wheels):
    """The tools without torch, beside the tutorial's records, which they have nested."""
    tools = without_torch(tmp_path_factory.mktemp("tools"), wheels, "core", "data", "scoring", "tools")
    with chdir(tools.folder):
        shop.main(customers=40)
    page = (ROOT / "docs" / "tools" / "tutorial.md").read_text(encoding="utf-8")
    (tools.folder / "shop.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    run(tools.relflow, "nest", "shop.yaml", "--out", "records", cwd=tools.folder)
    return tools


def test_the_tools_nest_predict_and_serve_without_torch(tools):
    records = pq.read_table(tools.folder / "records" / "test.parquet", columns=["country", "orders"]).to_pylist()
    records = [each | {"orders": [{"total": order["total"]} for order in each["orders"]]} for each in records]
    assert any(each["orders"] for each in records)
    model = taught(records, country=rf.Category, orders=rf.Branch(length=64, total=rf.Number))
    (tools.folder / "model.onnx").write_bytes(model.to_onnx())
    expected = model.predict(records, warn=False).to_pylist()

    run(tools.relflow, "predict", "model.onnx", "records/test.parquet", "--out", "scores.parquet", cwd=tools.folder)
    assert close(pq.read_table(tools.folder / "scores.parquet", columns=["answer"]).to_pylist(), expected)

    command = [tools.relflow, "serve", "model.onnx", "--port", "0"]
    with subprocess.Popen(command, cwd=tools.folder, env=variables(), stderr=subprocess.PIPE, text=True) as server:
        try:
            announced = server.stderr.readline()
            assert announced.startswith("Serving on http://127.0.0.1:")
            body, headers = json.dumps(records[0]).encode(), {"content-type": "application/json"}
            request = Request(announced.split()[-1] + "/predict", body, headers)
            with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                assert close(json.load(response)["predictions"], expected[:1])
        finally:
            server.kill()


def test_fit_without_torch_says_what_to_install(tools):
    done = attempt(tools.relflow, "fit", "records", "--out", "shop.relflow", cwd=tools.folder)
    assert done.returncode != 0
    assert "relflow-tools[fit]" in done.stderr
    assert "Traceback" not in done.stderr


def test_scoring_alone_scores_and_needs_only_numpy_onnxruntime_and_time_zones(environment, wheels):
    declared = message_from_bytes(member(wheels["relflow-scoring"], "/METADATA")).get_all("Requires-Dist")
    assert {each.name for each in map(Requirement, declared) if not each.marker} == {"numpy", "onnxruntime", "tzdata"}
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
