"""`relflow embed train`. It imports what it needs when it runs, so that `relflow --help` stays fast."""

import contextlib
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from relflow_embed.manifest.spec import EmbedTrainModeSpec


def train(
    manifest: Annotated[Path, typer.Argument(help="A .drtml file.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key: compute.embed_dim=64.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Only validate the manifest. No data is read.")] = False,
    start_from: Annotated[
        Path | None,
        typer.Option(
            metavar="SNAPSHOT", help="Update these vectors: a Parquet snapshot, or the manifest that wrote one."
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint of a run that stopped.")] = False,
) -> None:
    """Train the vectors that a manifest describes, and print the result as JSON."""
    from relflow_embed.errors import without_passwords
    from relflow_embed.manifest import compile_manifest

    overrides = list(overrides or ())
    if start_from is not None:  # JSON's quoting is also YAML's.
        overrides.append(f"embed_train.start_from={json.dumps(str(start_from.absolute()), ensure_ascii=False)}")
    if resume:
        from relflow_embed.staging import to_resume

        spec = to_resume(manifest, overrides)
    else:
        spec = compile_manifest(manifest, overrides)
    result = {"valid": True, **asdict(spec)} if check else train_with_progress(spec, resume=resume)
    print(without_passwords(json.dumps(result, indent=2, default=str)))


def train_with_progress(spec: "EmbedTrainModeSpec", *, resume: bool = False) -> dict[str, Any]:
    """Run a compiled manifest under a progress bar on stderr, and return its result."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from relflow_embed.run import run_embed_train

    console, tenths = Console(stderr=True), 0
    # Whatever a library prints goes to stderr, so that stdout holds only the JSON.
    with contextlib.redirect_stdout(sys.stderr), Progress(console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(spec.step), total=1.0)

        def advance(done: float) -> None:
            nonlocal tenths
            bar.update(task, completed=done)
            if not console.is_terminal and int(done * 10) > tenths:  # A log gets a line for each tenth.
                tenths = int(done * 10)
                print(f"{spec.step}: {done:.0%}", file=sys.stderr, flush=True)

        result = run_embed_train(spec, progress=advance, resume=resume)
        advance(1.0)
    return result
