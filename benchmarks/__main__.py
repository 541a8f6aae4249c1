"""Runs the comparisons one after another, and writes their results into docs/performance.md."""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks import exporting, page, speed

ROOT = Path(__file__).parents[1]
#: The parts that are programs of their own, which print Markdown.
PROGRAMS = (
    "arena",
    "embedding",
    "streaming",
    "serving",
    "live",
    "spark",
    "drafting",
    "nesting",
    "new_events",
    "reading",
    "reporting",
    "reasons",
    "survival",
    "pretraining",
    "vocabularies",
)
#: Those that also run the peer.
PEERED = {"speed": speed.measure, "exporting": exporting.measure}
PARTS = (*PEERED, *PROGRAMS)


def peer_python() -> Path:
    """The peer has our import name, so it gets an environment of its own, with the torch that we are measured on."""
    folder = ROOT / ".nox" / "peer"
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        torch = next(line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith("torch=="))
        subprocess.run([python, "-m", "pip", "install", "--quiet", torch, "relflow==0.4.0"], check=True)
        ready.touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with arena/, databases/, questions/, retail/ and text/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peer", type=Path, help="the Python of an environment that has the peer already")
    options = parser.parse_args()
    if not (options.data / "retail").is_dir():
        parser.error(f"{options.data} has no retail/. docs/performance.md says what the folder holds.")
    for part in options.only:
        if part in PEERED:
            text = PEERED[part](options.data, options.peer or peer_python())
        else:
            command = [sys.executable, "-m", f"benchmarks.{part}", options.data.resolve()]
            # A program that misses its target fails, but still prints what it measured.
            text = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False).stdout.strip()
        if not text:
            sys.exit(f"{part} failed: see its message above.")
        print(text, flush=True)
        page.write(part, text)


if __name__ == "__main__":
    main()
