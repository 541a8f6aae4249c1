"""Clean environments to install our distributions and plugins in, without a network."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

OFFLINE = ("--quiet", "--no-index", "--no-build-isolation", "--no-cache-dir")


def variables():
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}


def attempt(*command, cwd):
    return subprocess.run(command, cwd=cwd, env=variables(), capture_output=True, text=True, check=False)


def run(*command, cwd):
    done = attempt(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A new virtual environment that sees the third-party packages of this one, and none of ours.

    `without` are the beginnings of the names of packages that it does not see either.
    """

    def __init__(self, folder, without=()):
        self.folder = folder
        venv.create(folder, symlinks=True)
        paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
        self.python, self.packages = Path(paths["scripts"]) / "python", Path(paths["purelib"])
        self.relflow = self.python.with_name("relflow")
        # Hypothesis parses every imported module that is not in a folder of this name, which takes a minute.
        borrowed = folder / "borrowed" / "site-packages"
        borrowed.mkdir(parents=True)
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "relflow" not in entry.name and not entry.name.startswith(without):
                (borrowed / entry.name).symlink_to(entry)
        (self.packages / "borrowed.pth").write_text(f"{borrowed}\n")
        shutil.copy(Path(__file__).parents[1] / "collect_less.pth", self.packages)

    def pip(self, verb, *arguments, cwd=None):
        run(self.python, "-m", "pip", verb, *OFFLINE, *arguments, cwd=cwd or self.folder)

    def report(self, program):
        return json.loads(run(self.python, "-c", program, cwd=self.folder))
