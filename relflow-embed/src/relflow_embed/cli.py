"""`relflow embed`. Each command imports what it needs, so that `relflow --help` stays fast."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow as rf
from relflow_embed.train_command import train

embed = typer.Typer(no_args_is_help=True, help="Train and query skip-gram embeddings.")

Snapshot = Annotated[Path, typer.Argument(help="A Parquet snapshot, or the manifest that wrote one.")]


def _print(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


embed.command()(train)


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
