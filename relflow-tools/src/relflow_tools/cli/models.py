"""`relflow fit`, `predict` and `inspect`."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow as rf
import relflow_tools as tools
from relflow_data.databases.connection_strings import without_password
from relflow_data.dialect import Dialect
from relflow_tools.cli.evaluate import Weight, print_columns, print_scores
from relflow_tools.cli.options import Accelerator, DataFile, Json, PredictingFile, Preprocess, print_json, steps
from relflow_tools.evaluate.metric_names import ordered
from relflow_tools.models.load import refuse_exported

Columns = list[str] | None
NoTrees = Annotated[bool, typer.Option("--no-trees", help="The network alone, with no trees blended in.")]


def _column(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=text)


def fit(
    data: DataFile,
    *,
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Where to save the model. By default, DATA's name + .relflow.")
    ] = None,
    target: Annotated[Columns, _column("What to predict. The schema is then inferred.")] = None,
    schema: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML schema, in place of --target.")] = None,
    validate: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, a part of DATA.")] = None,
    holdout_by: Annotated[str | None, _column("Validate on all rows of a tenth of these entities.")] = None,
    holdout_time: Annotated[str | None, _column("Validate on the latest tenth by this time.")] = None,
    keep: Annotated[Columns, _column("Use a column that would be left out.")] = None,
    drop: Annotated[Columns, _column("Leave a column out.")] = None,
    sample_weight: Weight = None,
    preprocess: Preprocess = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Stop after this many, if not earlier.")] = None,
    minutes: Annotated[float | None, typer.Option(help="End within this time, with the best model so far.")] = None,
    no_trees: NoTrees = False,
    start_from: Annotated[Path | None, typer.Option(metavar="MODEL", help="Train this model further.")] = None,
    monitor: Annotated[str | None, typer.Option(metavar="METRIC", help="What to stop on, if not the loss.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="Of AdamW.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="Of AdamW.")] = None,
    dropout: Annotated[float | None, typer.Option(help="The share of a decoder's input that training drops.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides the first weights, the split and the order.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from where Ctrl-C or a crash stopped.")] = False,
    accelerator: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="auto takes a GPU that works.")] = "auto",
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Train a model and save it."""
    began = time.monotonic()
    if sum(each is not None for each in (validate, holdout_by, holdout_time)) > 1:
        raise rf.SchemaError("Give only one of --validate, --holdout-by and --holdout-time.")
    if out is None:
        out = Path(f"{data.resolve().stem}.relflow")
        if out.exists() and not resume:
            raise rf.SchemaError(f"{out} exists. Name the new model with --out, which may be that file.")
    holdout = rf.Holdout(by=holdout_by, time=holdout_time) if holdout_by or holdout_time else "auto"
    run = tools.fit  # This imports torch, which takes some of the minutes.
    if minutes is not None and minutes > 0:
        minutes = max(minutes - (time.monotonic() - began) / 60, 1e-6)
    refuse_exported(start_from)
    earlier = len(rf.read_header(start_from).history) if start_from else 0
    model = run(
        data,
        out,
        target=target or (),
        schema=schema,
        validate=validate or holdout,
        keep=keep or (),
        drop=drop or (),
        preprocess=steps(preprocess),
        sample_weight=sample_weight,
        seed=seed,
        resume=resume,
        start_from=start_from,
        minutes=minutes,
        trees=not no_trees,
        monitor=monitor,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        dropout=dropout,
        accelerator=accelerator,
        dialect=dialect,
        **({} if epochs is None else {"max_epochs": epochs}),
    )
    # Only this run's epochs are printed, since the earlier ones validated on other rows.
    model.history = [{**epoch, "epoch": number} for number, epoch in enumerate(model.history[earlier:])]
    facts = tools.inspect(model)
    if json:
        print_json(
            {"model": out, **{name: facts[name] for name in ("targets", "columns", "epochs", "best_epoch", "members")}}
        )
    else:
        _print_training(facts)
        print(f"Saved {out}")


def predict(
    model: PredictingFile,
    data: DataFile,
    *,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="A .parquet, .jsonl, .csv or .tsv file, or with --table a database.")
    ],
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The table to write in DuckDB, SQLite or PostgreSQL.")
    ] = None,
    if_exists: Annotated[str, typer.Option(metavar="fail|replace|append", help="If that table exists.")] = "fail",
    details: Annotated[
        bool, typer.Option("--details", help="In CSV, TSV or a database, also write each target's state and inferred.")
    ] = False,
    retain: Annotated[Columns, _column("Copy a column into the output. NEW=COLUMN renames it.")] = None,
    ranked: Annotated[
        str | None, typer.Option(metavar="TARGET", help="Write a row for each label that this target ranks.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="CHANCE", help="Also write a decision: yes from this chance up.")
    ] = None,
    reasons: Annotated[
        int | None, typer.Option(metavar="N", help="Also write the fields that moved each prediction most.")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="For --reasons, a file of typical rows, if not DATA.")] = None,
    preprocess: Preprocess = None,
    postprocess: Annotated[Columns, typer.Option(metavar="MODULE:NAME", help="A postprocess step.")] = None,
    accelerator: Accelerator = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Write a model's predictions, one row for each row of the data, or for each ranked label."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    retained = {each.split("=", 1)[0]: each.split("=", 1)[-1] for each in retain or ()}
    console, columns = Console(stderr=True), ("Predicting", BarColumn(20), "{task.completed:,} rows")
    with Progress(*columns, TimeElapsedColumn(), console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        rows = tools.predict(
            model,
            data,
            out,
            table=table,
            if_exists=if_exists,
            details=details,
            retain=retained,
            ranked=ranked,
            threshold=threshold,
            reasons=reasons,
            against=against,
            preprocess=steps(preprocess),
            postprocess=steps(postprocess, "postprocess"),
            dialect=dialect,
            progress=lambda done: bar.advance(task, done),
            accelerator=accelerator,
        )
    shown = out if table is None else without_password(out)
    if json:
        print_json({"out": shown, **({} if table is None else {"table": table}), "rows": rows})
    else:
        print(f"Wrote {rows:,} rows to {shown}" + ("" if table is None else f", table {table}"))


def inspect(model: PredictingFile, *, json: Json = False) -> None:
    """Show a model's fields, the columns that it reads, and how it validated."""
    facts = tools.inspect(model)
    if json:
        print_json(facts)
        return
    print(
        facts["description"], "\nIt reads:", *(f"  {name}: {kind}" for name, kind in facts["columns"].items()), sep="\n"
    )
    if facts["preprocess"]:
        print(f"through the preprocess steps {', '.join(facts['preprocess'])}")
    print()
    if "identity" in facts:
        print(f"It is an exported model, and its SHA-256 is {facts['identity']}.")
    else:
        _print_training(facts)


def _print_training(facts: Mapping[str, Any]) -> None:
    best, members = facts["best_epoch"], facts["members"]
    alone = {address: named for address, named in (best["validate"] if best else {}).items() if address not in members}
    number = f". The best on validation was number {best['epoch'] + 1}{':' if alone else '.'}" if best else ""
    print(f"Epochs: {facts['epochs']}{number}")
    print_scores(alone)
    for address, own in members.items():
        print(f"On validation, the blend for {address} and its network alone:")
        print_columns(address, ordered(own["blend"]), {"blend": own["blend"], "network": own["network"]})
        print("Weights:", ", ".join(f"{share:.0%} {name}" for name, share in own["weights"].items()))
    if any(own["refitted"] for own in members.values()):
        print("All but the network were then refitted with the validation rows, so judge the model on test rows.")
