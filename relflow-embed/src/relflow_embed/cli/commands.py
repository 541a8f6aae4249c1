"""`relflow embed`. Each command imports what it needs, so that `relflow --help` stays fast."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow as rf
from relflow_embed.cli.evaluate import evaluate
from relflow_embed.cli.train import train, train_with_progress

embed = typer.Typer(no_args_is_help=True, help="Train and query skip-gram embeddings.")

Snapshot = Annotated[Path, typer.Argument(help="A Parquet snapshot, or the manifest that wrote one.")]
Source = Annotated[Path, typer.Argument(help="UTF-8 text, one passage a line; or, with --column, CSV or Parquet.")]
Folder = Annotated[Path | None, typer.Option(help="The folder to write into. It is required.")]
Column = Annotated[
    str | None, typer.Option(help="The items' column; without --group, their path in records: invoices.lines.sku.")
]
Group = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="What the rows of a basket share. Repeat it for several.")
]
OrderBy = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Make each group a sequence, by these numbers or dates. Repeat it for ties."),
]
DateFormat = Annotated[str | None, typer.Option(help="How --order-by spells its dates: '%d/%m/%Y %H:%M'.")]
Baskets = Annotated[bool, typer.Option("--baskets", help="Text: each line is a basket, in no order.")]
MinCount = Annotated[int, typer.Option(help="Leave out rarer tokens.")]
Window = Annotated[int, typer.Option(help="Text and sequences: the greatest distance within a pair.")]
Subsample = Annotated[
    float | None,
    typer.Option(help="Thin out tokens more frequent than this: 1e-4 in a large text, 0 (off) in sequences."),
]
Passes = Annotated[int, typer.Option(help="The number of subsamples to average.")]
MaxPartners = Annotated[int, typer.Option(help="Baskets: the most items that one is paired with.")]
Seed = Annotated[int, typer.Option(help="Seeds the sampling.")]


def _print(result: Any) -> None:
    # Words of any script stay legible, where the output can hold them.
    legible = (sys.stdout.encoding or "").lower() == "utf-8"
    text = json.dumps(result, indent=2, default=str, ensure_ascii=not legible)
    print(text.encode(errors="backslashreplace").decode())


def _counting(context: typer.Context) -> dict[str, Any]:
    """A command's options as arguments. One who gives only a table hears of its columns before the missing --out."""
    from relflow_embed.corpus import sources

    options = dict(context.params)
    if (out := options.pop("out")) is None:
        sources.Source.of(options["source"], column=options["column"], group=options["group"])
        raise typer.BadParameter("Name the folder to write into.", param_hint="--out")
    return options | {"out_dir": out}


@embed.command()
def fit(
    context: typer.Context,
    source: Source,
    *,
    out: Folder = None,
    dim: Annotated[int | None, typer.Option(help="The length of a vector: 128, or that of --start-from.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Passes over the pairs: 8, or 15 for baskets.")] = None,
    start_from: Annotated[Path | None, typer.Option(metavar="SNAPSHOT", help="Update these vectors.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a key of the manifest.")
    ] = None,
    column: Column = None,
    group: Group = None,
    order_by: OrderBy = None,
    date_format: DateFormat = None,
    baskets: Baskets = False,
    min_count: MinCount = 5,
    window: Window = 5,
    subsample: Subsample = None,
    passes: Passes = 2,
    max_partners: MaxPartners = 100,
    seed: Seed = 0,
) -> None:
    """Go from data to vectors: count pairs as `pairs` does, and train on them."""
    from relflow_embed.fit import prepare

    _print(train_with_progress(prepare(**_counting(context))))


embed.command()(train)


@embed.command()
def pairs(
    context: typer.Context,
    source: Source,
    *,
    out: Folder = None,
    column: Column = None,
    group: Group = None,
    order_by: OrderBy = None,
    date_format: DateFormat = None,
    baskets: Baskets = False,
    min_count: MinCount = 5,
    window: Window = 5,
    subsample: Subsample = None,
    passes: Passes = 2,
    max_partners: MaxPartners = 100,
    seed: Seed = 0,
) -> None:
    """Count co-occurrences in text, sequences or baskets, and write a manifest that trains on them."""
    from relflow_embed.corpus.pairs import make_pairs

    _print(make_pairs(**_counting(context)))


embed.command()(evaluate)


@embed.command()
def neighbors(
    snapshot: Snapshot,
    tokens: Annotated[
        list[str] | None, typer.Argument(help="Several are added. Put -- before one that starts with a dash.")
    ] = None,
    top: Annotated[int, typer.Option(help="How many to list.")] = 10,
    *,
    minus: Annotated[list[str] | None, typer.Option(metavar="TOKEN", help="Subtract it. Repeat it for more.")] = None,
    names: Annotated[Path | None, typer.Option(help="A CSV or Parquet file of tokens and their descriptions.")] = None,
    name_columns: Annotated[
        tuple[str, str] | None, typer.Option(metavar="TOKEN NAME", help="Those two columns, if --names has more.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Write every token's neighbours to --out.")] = False,
    out: Annotated[Path | None, typer.Option(help="With --all, the .parquet or .csv file to write.")] = None,
) -> None:
    """List the tokens nearest to one, or to a sum and difference of several, by cosine similarity."""
    from relflow_embed import lookup

    if every != (out is not None) or every == bool(tokens or minus):
        raise typer.BadParameter("Give tokens to look up, or else both --all and --out FILE.")
    if out is None:
        _print(lookup.neighbors(snapshot, tokens or (), top, minus=minus or (), names=names, name_columns=name_columns))
    else:
        _print(lookup.write_neighbors(snapshot, out, top, names=names, name_columns=name_columns))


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
