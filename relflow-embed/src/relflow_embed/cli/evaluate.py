"""`relflow embed evaluate`. It imports what it needs when it runs, so that `relflow --help` stays fast."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer


def evaluate(
    snapshot: Annotated[Path, typer.Argument(help="A Parquet snapshot, or the manifest that wrote one.")],
    data: Annotated[Path | None, typer.Argument(help="Held-out baskets or pairs.")] = None,
    *,
    column: Annotated[str | None, typer.Option(help="The items' column, or their path in nested records.")] = None,
    group: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="What the rows of a basket share.")] = None,
    partner: Annotated[str | None, typer.Option(metavar="COLUMN", help="Pairs: the item that --column met.")] = None,
    weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="Pairs: how much each counts.")] = None,
    k: Annotated[int, typer.Option("--k", "--top", help="How many neighbours count.")] = 10,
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
    from relflow_embed.query import evaluation, word_tests

    if data is None and (not (similarity or analogies) or column or group or partner or weight or trained_on):
        raise typer.BadParameter("Give a file of held-out baskets or pairs, or only --similarity and --analogies.")
    result: dict[str, Any] = {}
    if data is not None:
        result = evaluation.evaluate(
            snapshot, data, column=column, group=group, partner=partner, weight=weight, k=k, trained_on=trained_on
        )
    if similarity:
        result["similarity"] = {str(path): word_tests.evaluate_similarity(snapshot, path) for path in similarity}
    if analogies:
        result["analogies"] = {str(path): word_tests.evaluate_analogies(snapshot, path) for path in analogies}
    print(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))


def _unknown(result: dict[str, Any], things: str) -> str:
    return f"{result[f'unknown_{things}']:,} of {result[things]:,} {things}"


def _lines(result: dict[str, Any]) -> list[str]:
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
