import json
import os
import subprocess
import sys

import pytest

HOOK = """
import relflow as rf

@rf.hookimpl
def relflow_commands(app):
    @app.command()
    def greet():
        raise rf.DataError("a plain message")

    @app.command()
    def openmp():
        import torch
"""


@pytest.fixture(scope="module")
def relflow(tmp_path_factory):
    """The command, beside a distribution with a broken datatype, a broken command and a working one."""
    site = tmp_path_factory.mktemp("site")
    (site / "shaky-1.2.dist-info").mkdir()
    (site / "shaky-1.2.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: shaky\nVersion: 1.2\n")
    (site / "shaky-1.2.dist-info" / "entry_points.txt").write_text(
        "[relflow.datatypes]\nbroken = shaky_broken\n[relflow.commands]\nbad = shaky_broken\ngreet = shaky_hook\n"
    )
    (site / "shaky_broken.py").write_text("raise ImportError('no [red]wheel')")
    (site / "shaky_hook.py").write_text(HOOK)

    def run(*arguments, **variables):
        command = [sys.executable, "-X", "importtime", "-c", "from relflow.cli.main import main; main()", *arguments]
        environment = os.environ | {"PYTHONPATH": str(site)} | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run


def test_plugins_lists_each_datatype_and_survives_a_broken_one(relflow):
    listed = {entry["name"]: entry for entry in json.loads(relflow("plugins", "--json").stdout)}
    assert [name for name, entry in listed.items() if entry["error"]] == ["broken"]
    assert (listed["broken"]["distribution"], listed["broken"]["version"]) == ("shaky", "1.2")
    assert "no [red]wheel" in listed["broken"]["error"]
    assert listed["number"]["capabilities"] == ["input", "target", "embed", "output", "export", "packed"]
    assert listed["text"]["capabilities"] == ["input", "packed"]


def test_help_has_the_working_commands_and_loads_no_torch(relflow):
    done = relflow("--help")
    assert "greet" in done.stdout
    assert "The command 'bad' of shaky failed to load" in done.stderr
    assert " torch" not in done.stderr
    assert "relflow_types_builtin" not in done.stderr


def test_a_users_mistake_is_a_message_and_not_a_traceback(relflow):
    done = relflow("greet")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "a plain message")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("chosen", "spins"), [({}, 3000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)]
)
def test_threads_spin_briefly_unless_the_user_chose_otherwise(relflow, chosen, spins):
    assert f"GOMP_SPINCOUNT = '{spins}'" in relflow("openmp", OMP_DISPLAY_ENV="VERBOSE", **chosen).stderr
