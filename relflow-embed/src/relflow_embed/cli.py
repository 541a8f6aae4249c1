"""`relflow embed`. Each command imports what it needs, so that `relflow --help` stays fast."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow as rf

embed = typer.Typer(no_args_is_help=True, help="Train and query skip-gram embeddings.")

Snapshot = Annotated[Path, typer.Argument(help="A Parquet snapshot, or the manifest that wrote one.")]


def _print(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


@embed.command()
def train(
    manifest: Annotated[Path, typer.Argument(help="A .drtml file.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key: compute.embed_dim=64.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Only validate the manifest. No data is read.")] = False,
) -> None:
    """Train the vectors that a manifest describes, and print the result as JSON."""
    from dataclasses import asdict

    from relflow_embed.manifest import compile_manifest

    spec = compile_manifest(manifest, overrides or ())
    if check:
        _print({"valid": True, **asdict(spec)})
        return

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

        result = run_embed_train(spec, progress=advance)
        advance(1.0)
    _print(result)


@embed.command()
def pairs(
    source: Annotated[Path, typer.Argument(help="UTF-8 text, one passage a line; or, with --column, Parquet records.")],
    *,
    out: Annotated[Path, typer.Option(help="The folder for the pairs, the counts and the manifest.")],
    column: Annotated[str | None, typer.Option(help="The path of a basket's items: invoices.lines.sku.")] = None,
    min_count: Annotated[int, typer.Option(help="Leave out rarer tokens.")] = 5,
    window: Annotated[int, typer.Option(help="Text: the greatest distance within a pair.")] = 5,
    subsample: Annotated[float, typer.Option(help="Text: thin out words more frequent than this; 0 for off.")] = 1e-4,
    passes: Annotated[int, typer.Option(help="Text: the number of subsamples to average.")] = 2,
    max_partners: Annotated[int, typer.Option(help="Baskets: the most items that one is paired with.")] = 100,
    seed: Annotated[int, typer.Option(help="Seeds the sampling.")] = 0,
) -> None:
    """Count co-occurrences in text or in baskets, and write a manifest that trains on them."""
    from relflow_embed.pairs import make_pairs

    _print(
        make_pairs(
            source,
            out,
            column=column,
            min_count=min_count,
            window=window,
            subsample=subsample,
            passes=passes,
            max_partners=max_partners,
            seed=seed,
        )
    )


@embed.command()
def neighbors(
    snapshot: Snapshot,
    token: Annotated[str, typer.Argument(help="Put -- before one that starts with a dash.")],
    top: Annotated[int, typer.Option(help="How many to list.")] = 10,
) -> None:
    """List the tokens nearest to one, by cosine similarity."""
    from relflow_embed import lookup

    _print(lookup.neighbors(snapshot, token, top))


@embed.command()
def export(
    snapshot: Snapshot,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    binary: Annotated[bool, typer.Option("--binary", help="Write the binary variant.")] = False,
) -> None:
    """Write a snapshot in word2vec format, which gensim loads."""
    from relflow_embed import lookup

    _print(lookup.export(snapshot, out, binary=binary))


@rf.hookimpl
def relflow_commands(app: typer.Typer) -> None:
    app.add_typer(embed, name="embed")
