"""The plugin tutorial's commands, as typed: each is installed before it is used, and takes its arguments.

Installing for real needs an index, so the distributions' own requirements stand in for pip.
"""

import re
import shlex
import sys
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

from packaging.requirements import Requirement
from typer.main import get_command

from relflow.cli.main import build
from tests.project.environments import run

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "plugins" / "tutorial.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"^```sh\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
    for line in block.splitlines()
]
PROGRAMS = {entry.name: entry.dist.name for entry in entry_points(group="console_scripts")}


def installed_by(argument, folder):
    """The names of the distribution that `pip install argument` installs, and of those that come with it."""
    if not argument.startswith("."):
        assert not argument.startswith("relflow"), "Give a path. PyPI's relflow is another project."
        return {argument}
    path, _, extra = argument.rstrip("]").partition("[")
    project = tomllib.loads((folder / path / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(project["optional-dependencies"][extra] if extra else ())]
    names = {Requirement(line).name for line in lines}
    ours = [installed_by(f"./{name}", ROOT) for name in names if name.startswith("relflow")]
    return names.union([project["name"]], *ours)


def test_each_command_works_with_what_the_earlier_ones_installed(tmp_path):
    (tmp_path / "relflow").symlink_to(ROOT)
    (settings := tmp_path / "settings.yaml").write_text(f"replay_dir: {tmp_path}\ncookiecutters_dir: {tmp_path}\n")
    assert COMMANDS[:2] == [["python", "-m", "venv", ".venv"], [".", ".venv/bin/activate"]]
    folder, installed, relflow = tmp_path, set(), get_command(build())
    for program, *arguments in COMMANDS[2:]:
        assert program in ("cd", "pip", "python") or PROGRAMS[program] in installed, program
        match program, arguments:
            case "cd", [path]:
                folder /= path
            case "pip", ["install", *wanted]:
                found = {name for each in wanted if each != "--editable" for name in installed_by(each, folder)}
                if "--editable" in wanted:  # Or pip would look for ours in an index.
                    assert {name for name in found if name.startswith("relflow")} - installed == {folder.name}
                installed |= found
            case "cookiecutter", _:
                run(sys.executable, "-m", "cookiecutter", "--config-file", settings, *arguments, cwd=folder)
            case "python", [script]:
                assert f"as `{script}`:" in PAGE
            case "relflow", [name, *rest]:
                assert name == "plugins" or "relflow-tools" in installed
                relflow.commands[name].make_context(name, rest)
            case "nox", ["--", core]:
                assert "relflow-core" in installed_by(core, folder)
            case other:
                assert other == ("pytest", [])
    assert (folder / "src" / "relflow_geo_point" / "__init__.py").is_file()
    assert {"relflow-tools", "nox", "pytest"} <= installed
