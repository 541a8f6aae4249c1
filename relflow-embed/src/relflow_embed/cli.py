"""`relflow embed`. Each command imports what it needs, so that `relflow --help` stays fast."""

import contextlib
import inspect
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import relflow as rf
from relflow_embed import corpus

if TYPE_CHECKING:
    from relflow_embed.manifest.spec import EmbedTrainModeSpec

embed = typer.Typer(no_args_is_help=True, help="Train and query skip-gram embeddings.")

Snapshot = Annotated[Path, typer.Argument(help="A Parquet snapshot, or the manifest that wrote one.")]
Separator = Annotated[str | None, typer.Option(help="What stands between a table's columns, if that is in doubt.")]
Encoding = Annotated[str | None, typer.Option(help="A table's encoding, if it is not UTF-8.")]


def _print(result: Any) -> None:
    # Words of any script stay legible, where the output can hold them.
    legible = (sys.stdout.encoding or "").lower() == "utf-8"
    text = json.dumps(result, indent=2, default=str, ensure_ascii=not legible)
    print(text.encode(errors="backslashreplace").decode())


def _as_arguments(context: typer.Context) -> dict[str, Any]:
    """The options of `pairs` or `fit` for their functions. A table's missing columns are reported before --out."""
    from relflow_data.locations import asking_once
    from relflow_embed.corpus import sources

    options = dict(context.params)
    if (out := options.pop("out")) is None:
        with asking_once():
            sources.Source.of(options["source"], column=options["column"], group=options["group"])
        raise typer.BadParameter("Name the folder to write into.", param_hint="--out")
    return options | {"out_dir": out}


def pairs(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(help="UTF-8 text, one passage a line; or, with --column, a table.")],
    *,
    out: Annotated[Path | None, typer.Option(help="The folder to write into. It is required.")] = None,
    column: Annotated[
        str | None, typer.Option(help="The items' column; without --group, their path in records: invoices.lines.sku.")
    ] = None,
    group: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="What the rows of a basket share. Repeat it for several.")
    ] = None,
    order_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Make each group a sequence, by these numbers or dates. Repeat it for ties."
        ),
    ] = None,
    date_format: Annotated[str | None, typer.Option(help="How --order-by spells its dates: '%d/%m/%Y %H:%M'.")] = None,
    first_year: Annotated[int | None, typer.Option(help="Years of two digits are the hundred from this on.")] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    baskets: Annotated[bool, typer.Option("--baskets", help="Text: each line is a basket, in no order.")] = False,
    min_count: Annotated[int, typer.Option(help="Leave out rarer tokens.")] = corpus.MIN_COUNT,
    window: Annotated[
        int, typer.Option(help="Text and sequences: the greatest distance within a pair.")
    ] = corpus.WINDOW,
    subsample: Annotated[
        float | None,
        typer.Option(help="Thin out tokens more frequent than this: 1e-4 in a large text, 0 (off) in sequences."),
    ] = None,
    passes: Annotated[int, typer.Option(help="The number of subsamples to average.")] = corpus.PASSES,
    max_partners: Annotated[
        int, typer.Option(help="Baskets: the most items that one is paired with.")
    ] = corpus.MAX_PARTNERS,
    seed: Annotated[int, typer.Option(help="Seeds the sampling.")] = 0,
) -> None:
    """Count co-occurrences in text, sequences or baskets, and write a manifest that trains on them."""
    from relflow_embed.corpus.pairs import make_pairs

    _print(make_pairs(**_as_arguments(context)))


def _with_options_of_pairs(command: Any) -> Any:
    """Typer reads a command's options from its signature, so those of `pairs` are put before the command's own."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is each.KEYWORD_ONLY]
    command.__signature__ = inspect.Signature([*inspect.signature(pairs).parameters.values(), *own])
    return command


@embed.command()
@_with_options_of_pairs
def fit(
    context: typer.Context,
    *,
    dim: Annotated[int | None, typer.Option(help="The length of a vector: 128, or that of --start-from.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Passes over the pairs: 8, or 15 for baskets.")] = None,
    start_from: Annotated[Path | None, typer.Option(metavar="SNAPSHOT", help="Update these vectors.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a key of the manifest.")
    ] = None,
    **counting: Any,
) -> None:
    """Go from data to vectors: count pairs as `pairs` does, and train on them."""
    from relflow_embed.pipeline import prepare

    _print(_train_with_progress(prepare(**_as_arguments(context))))


@embed.command()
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
    from relflow_embed.errors import without_credentials
    from relflow_embed.manifest import compile_manifest, document

    overrides = list(overrides or ())
    if start_from is not None:
        overrides.append(document.start_override(start_from))
    if resume:
        from relflow_embed.engine.staging import to_resume

        spec = to_resume(manifest, overrides)
    else:
        spec = compile_manifest(manifest, overrides)
    result = {"valid": True, **asdict(spec)} if check else _train_with_progress(spec, resume=resume)
    print(without_credentials(json.dumps(result, indent=2, default=str)))


def _train_with_progress(spec: "EmbedTrainModeSpec", *, resume: bool = False) -> dict[str, Any]:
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


embed.command()(pairs)  # Here, so that --help lists `fit` first.


@embed.command()
def evaluate(
    snapshot: Snapshot,
    data: Annotated[Path | None, typer.Argument(help="Held-out baskets or pairs.")] = None,
    *,
    column: Annotated[str | None, typer.Option(help="The items' column, or their path in nested records.")] = None,
    group: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="What the rows of a basket share.")] = None,
    partner: Annotated[str | None, typer.Option(metavar="COLUMN", help="Pairs: the item that --column met.")] = None,
    weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="Pairs: how much each counts.")] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    k: Annotated[int, typer.Option("--k", help="How many neighbours count.")] = 10,
    trained_on: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The pairs for the baselines, if not beside the snapshot.")
    ] = None,
    similarity: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Lines of two words and a score. Repeat it for several.")
    ] = None,
    analogies: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Lines of four words. Repeat it for several.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score vectors on held-out baskets or pairs, beside two baselines, or on word similarities and analogies."""
    from relflow_embed.query import evaluation, word_benchmarks

    if data is None and (not (similarity or analogies) or column or group or partner or weight or trained_on):
        raise typer.BadParameter("Give a file of held-out baskets or pairs, or only --similarity and --analogies.")
    result: dict[str, Any] = {}
    if data is not None:
        result = evaluation.evaluate(
            snapshot,
            data,
            column=column,
            group=group,
            partner=partner,
            weight=weight,
            separator=separator,
            encoding=encoding,
            k=k,
            trained_on=trained_on,
        )
    if similarity:
        result["similarity"] = {str(path): word_benchmarks.evaluate_similarity(snapshot, path) for path in similarity}
    if analogies:
        result["analogies"] = {str(path): word_benchmarks.evaluate_analogies(snapshot, path) for path in analogies}
    print(json.dumps(result, indent=2) if as_json else "\n".join(_score_lines(result)))


def _unknown(result: dict[str, Any], things: str) -> str:
    return f"{result[f'unknown_{things}']:,} of {result[things]:,} {things}"


def _score_lines(result: dict[str, Any]) -> list[str]:
    lines = []
    if "scores" in result:
        lines.append(f"{'at ' + str(result['k']):<14}{'hit rate':>10}{'reciprocal rank':>18}")
        for name, scores in result["scores"].items():
            lines.append(f"{name:<14}{scores['hit_rate']:>10.4f}{scores['reciprocal_rank']:>18.4f}")
        if "baskets" in result:
            lines.append(f"Scored: {result['scored_baskets']:,} of {result['baskets']:,} baskets, with 2+ known items.")
        lines.append(f"Unknown, and left out: {_unknown(result, 'items')}, in {_unknown(result, 'pairs')}.")
    for path, scores in result.get("similarity", {}).items():
        correlations = f"Spearman {scores['spearman']:.4f}, Pearson {scores['pearson']:.4f}"
        lines.append(f"{path}: {correlations}; {_unknown(scores, 'pairs')} unknown")
    for path, scores in result.get("analogies", {}).items():
        lines.append(f"{path}: accuracy {scores['accuracy']:.4f}; {_unknown(scores, 'questions')} unknown")
        lines += [f"  {name:<30}{accuracy:.4f}" for name, accuracy in scores["sections"].items()]
    return lines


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
    from relflow_embed.query import neighbors as lookup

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
    from relflow_embed.sinks import word2vec

    _print(word2vec.export(snapshot, out, binary=binary))


@rf.hookimpl
def relflow_commands(app: typer.Typer) -> None:
    app.add_typer(embed, name="embed")
