"""Starts each measurement in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def trial(name: str, data: Path, python: str = sys.executable, /, **options: Any) -> dict[str, Any]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [python, "-m", "benchmarks.trial", name, str(data.resolve()), json.dumps(options)]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(command, env=environment, cwd=scratch, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    print(name, options, result, file=sys.stderr, flush=True)
    return result
