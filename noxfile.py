"""The project's commands: `python noxfile.py -s demo` and `python noxfile.py -s check`.

Run as a script, this file needs only Python: it installs nox into the environment that the sessions use. They all
share that one, in `.nox/shared`, since torch is too large to install once for each.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import Any

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"relflow needs Python 3.11 or later, and this is {sys.version.split()[0]}.")

import tomllib

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".nox" / "shared"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")
CONSTRAINTS = ROOT / "constraints.txt"
#: The newest is the last for which every dependency has wheels.
PYTHONS = {"lowest": "3.11", "newest": "3.14"}
#: Two processes that take whole files, in the order of tests/conftest.py.
WORKERS = ("-n", "2", "--dist", "loadfile", "--no-loadscope-reorder")


def project_in(folder: Path) -> Any:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


DISTRIBUTIONS = [ROOT / requirement.partition("{root:uri}/")[2] for requirement in project_in(ROOT)["dependencies"]]


def install(step: str, *requirements: str) -> None:
    """Install into the shared environment, unless this step has succeeded since the requirements last changed."""
    sources = [CONSTRAINTS, *(folder / "pyproject.toml" for folder in (ROOT, *DISTRIBUTIONS))]
    digest = hashlib.sha256(repr(requirements).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    stamp = ENVIRONMENT / f"{step}.installed"
    if stamp.exists() and stamp.read_text() == digest:
        return
    if not any(ENVIRONMENT.glob("*.installed")):
        venv.create(ENVIRONMENT, clear=True, symlinks=os.name != "nt", with_pip=True)
    print(f"Installing what {step} needs into {ENVIRONMENT}", flush=True)
    command = [PYTHON, "-m", "pip", "install", "--constraint", str(CONSTRAINTS), *requirements]
    if subprocess.call(command, cwd=ROOT):
        sys.exit("pip failed: see its message above. The same command tries again.")
    stamp.write_text(digest)


def install_nox() -> None:
    # The pip that comes with Python may be too old for dependency groups. The last three build packages, which
    # spares pip an environment for each.
    install("nox", "nox", "pip", "editables", "hatchling", "setuptools")


if __name__ == "__main__":
    install_nox()
    sys.exit(subprocess.call([PYTHON, "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"), *sys.argv[1:]]))

import nox  # noqa: E402

nox.options.default_venv_backend = "none"
nox.options.sessions = ["check"]


def prepare(session: nox.Session, group: str) -> None:
    """Install the distributions, editable, with a dependency group, and put their programs first on the path."""
    install_nox()
    install(group, "--no-build-isolation", "--group", group, *(f"--editable={folder}" for folder in DISTRIBUTIONS))
    session.env["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"


@nox.session
def demo(session: nox.Session) -> None:
    """From a CSV file of flights to a model of late arrivals and its report, in `demo/`."""
    prepare(session, "demo")
    session.run(PYTHON, "examples/flights.py", *session.posargs)


@nox.session
def check(session: nox.Session) -> None:
    """Lint, check formatting, types and imports, build the manual, and run the tests. `-- ARGS` go to pytest."""
    prepare(session, "dev")
    session.run(PYTHON, "-m", "ruff", "check", ".")
    session.run(PYTHON, "-m", "ruff", "format", "--check", ".")
    shutil.copy(ROOT / "tests" / "collect_less.pth", paths_of(str(ENVIRONMENT))["purelib"])
    # With an empty cache mypy keeps one core busy for a long time, so the rest goes on beside it.
    with subprocess.Popen([PYTHON, "-m", "mypy"], cwd=ROOT) as mypy:
        session.run(str(PROGRAMS / "lint-imports"))
        build_manual(session)
        if not mypy.poll():
            session.run(PYTHON, "-m", "pytest", *WORKERS, *session.posargs, env={"OMP_NUM_THREADS": "1"})
    if mypy.returncode:
        session.error("mypy failed: see its messages above.")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual as a site, in `site/`. A broken link or any other warning fails it."""
    prepare(session, "docs")
    build_manual(session)


def build_manual(session: nox.Session) -> None:
    session.run(PYTHON, "docs/build_site.py")


@nox.session
def bench(session: nox.Session) -> None:
    """Run every comparison on `-- DATA`, and write the tables and plots of docs/performance.md."""
    prepare(session, "bench")
    # Paths are the caller's, so this runs from the caller's folder.
    session.chdir(session.invoked_from)
    session.run(PYTHON, "-m", "benchmarks", *session.posargs, env={"PYTHONPATH": str(ROOT)})


@nox.session
@nox.parametrize("end", list(PYTHONS), ids=list(PYTHONS))
def versions(session: nox.Session, end: str) -> None:
    """Run the smoke tests on the lowest declared versions, and on the newest Python with the newest versions."""
    install_nox()
    install("versions", "uv")
    # The tests write workbooks with openpyxl, serve S3 with moto, and carry a mark of pytest-xdist.
    wanted = ["flask", "flask-cors", "moto[s3]", "openpyxl", "pytest-xdist"]
    for folder in DISTRIBUTIONS:
        project = project_in(folder)
        extras = project.get("optional-dependencies", {})
        wanted.append(f"--editable={folder}[{','.join(extras)}]".removesuffix("[]"))
        if end == "lowest":
            # Exact pins, since a resolver would quietly pass over a floor that cannot be installed beside the others.
            declared = [*project["dependencies"], *(line for lines in extras.values() for line in lines)]
            wanted += [line.replace(">=", "==") for line in declared if not line.startswith("relflow-")]
    uv = str(PROGRAMS / "uv")
    with tempfile.TemporaryDirectory() as scratch:
        python = str(Path(scratch, PROGRAMS.name, "python"))
        session.run(uv, "venv", "--no-project", "--no-python-downloads", "--python", PYTHONS[end], scratch)
        session.run(uv, "pip", "install", "--python", python, *wanted)
        tests = session.posargs or (ROOT / "tests" / "smoke" / "tests.txt").read_text(encoding="utf-8").split()
        session.run(python, "-m", "pytest", *tests, env={"OMP_NUM_THREADS": "1", "CI": "1"})


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the conformance suite on the built-in datatypes, or with `-- PATH` on the package in that folder."""
    python, tests, options = PYTHON, ROOT / "tests" / "builtin", [*WORKERS, *session.posargs]
    given = bool(session.posargs) and not session.posargs[0].startswith("-")
    if given:
        tests, options = Path(session.invoked_from, session.posargs[0]).resolve(), session.posargs[1:]
        if not any((tests / name).is_file() for name in ("pyproject.toml", "setup.py")):
            session.error(f"{tests} has no pyproject.toml. Give the folder of the package that provides the datatype.")
    prepare(session, "dev")
    with tempfile.TemporaryDirectory() as folder:
        if given:
            python = overlay(folder)
            session.run(python, "-m", "pip", "install", "--quiet", f"--editable={tests}")
        session.run(python, "-m", "pytest", "-p", "noxfile", str(tests), *options, env={"OMP_NUM_THREADS": "1"})


def paths_of(environment: str) -> dict[str, str]:
    return sysconfig.get_paths("venv", vars={"base": environment, "platbase": environment})


def overlay(folder: str) -> str:
    """The Python of a new environment that sees the shared one, and installs nothing into it."""
    own, shared = paths_of(folder), paths_of(str(ENVIRONMENT))
    venv.create(folder, symlinks=os.name != "nt")
    Path(own["purelib"], "shared.pth").write_text(f"import site; site.addsitedir({shared['purelib']!r})\n")
    return str(Path(own["scripts"], "python"))


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Keep the conformance tests alone. The session above gives pytest this file as a plugin."""
    from relflow_conformance import Conformance

    items[:] = [item for item in items if issubclass(getattr(item, "cls", None) or object, Conformance)]
