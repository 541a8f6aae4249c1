"""What the commands share: arguments, the flags for reading text, progress, JSON output and exit codes."""

import contextlib
import functools
import importlib
import inspect
import json
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.locations import as_url, asking_once

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model.")]
PredictingFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved or exported model.")]
DataFile = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A CSV, TSV, JSON, JSON Lines, .xlsx or Parquet file, a folder of Parquet files, or a URL."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Preprocess = Annotated[
    list[str] | None, typer.Option(metavar="MODULE:NAME", help="A preprocess step. Repeat it for several.")
]
Accelerator = Annotated[
    str | None, typer.Option(metavar="auto|cpu|cuda", help="Where the model runs. By default, on the CPU.")
]

_EXIT_CODES = {rf.SchemaError: 2, rf.DataError: 3, rf.ModelFileError: 4, rf.TrainingError: 5, rf.PluginError: 6}
_DIALECT = {
    "separator": "What stands between columns.",
    "decimal": "The decimal mark: . or ,",
    "date_format": "How dates are spelled, such as %d/%m/%Y.",
    "encoding": "The text's encoding, if not UTF-8.",
    "null": "A spelling of a missing value. Repeat it for several.",
    "text": "A column to keep as it is written, such as codes. Repeat it for several.",
    "sheet": "The sheet to read of an .xlsx workbook.",
    "first_year": "A year of two digits is one of the hundred from this year on.",
}
_REPEATED = ("null", "text")


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Turns a `dialect` parameter into its flags, and a user's mistake into a message and an exit code."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "dialect"]
    reads = "dialect" in signature.parameters
    for name, text in _DIALECT.items() if reads else ():
        kind: Any = list[str] | None if name in _REPEATED else int | None if name == "first_year" else str | None
        annotation = Annotated[kind, typer.Option(help=text, rich_help_panel="Reading files")]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    @functools.wraps(function)
    def run(**given: Any) -> None:
        try:
            if reads:
                chosen = {name: given.pop(name) for name in _DIALECT}
                chosen.update({name: tuple(chosen[name] or ()) for name in _REPEATED})
                given["dialect"] = Dialect(**chosen)
            # typer has no type for either a path or a URL, and its Path has made one slash of a URL's two.
            given |= {name: as_url(value) or value for name, value in given.items() if isinstance(value, Path)}
            with _without_repeats(training=function.__name__ == "fit"), _warnings_as_lines(), asking_once():
                function(**given)
        except (rf.RelflowError, OSError) as error:
            if _follows_interrupt(error):
                raise typer.Exit(130) from None
            # As one of our errors, the system's loses any password too.
            print(getattr(error, "command_message", None) or rf.RelflowError(str(error)), file=sys.stderr)
            raise typer.Exit(next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1)) from None
        except KeyboardInterrupt:
            raise typer.Exit(130) from None

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _follows_interrupt(error: BaseException | None) -> bool:
    """A library that is interrupted may raise an error of its own, which would be blamed on the data."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _follows_interrupt(error.__context__))


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Each `rf.RelflowWarning` once, without the place in the source that Python adds."""
    said: set[str] = set()
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **rest: Any) -> None:
        if not issubclass(category, rf.RelflowWarning):
            usual(message, category, *place, **rest)
        elif (line := " ".join(str(message).splitlines())) not in said:
            said.add(line)
            print(line, file=sys.stderr)

    with warnings.catch_warnings(action="always", category=rf.RelflowWarning):
        warnings.showwarning = show
        yield


@contextlib.contextmanager
def _without_repeats(training: bool) -> Iterator[None]:
    """A model repeats some warnings at every pass, with other counts. Rare labels are for training alone to tell."""
    said: set[tuple[str, str]] = set()
    rare: dict[str, logging.LogRecord] = {}  # the last for each field, since the first counts only a few steps

    def fresh(record: logging.LogRecord) -> bool:
        if address := getattr(record, "rare_labels_of", None):
            rare[address] = record
            return False
        subject, _, rest = record.getMessage().partition(": ")
        before = len(said)
        said.add((subject, re.sub(r"[\d,]+", "", rest)))
        return len(said) > before

    logging.getLogger("relflow").addFilter(fresh)
    try:
        yield
    finally:
        logging.getLogger("relflow").removeFilter(fresh)
    for record in rare.values() if training else ():
        logging.getLogger("relflow").handle(record)


def steps(names: list[str] | None, option: str = "preprocess") -> list[Callable[..., Any]]:
    """The functions that `--option module:name` names. A module is also looked for in the working folder."""
    if names:
        sys.path.append(str(Path.cwd()))
    found = []
    for given in names or ():
        module, _, name = given.rpartition(":")
        if not module or not name:
            raise rf.SchemaError(
                f"--{option} {given} is not MODULE:NAME. For tidy in steps.py, write steps:tidy.", option=option
            )
        try:
            with contextlib.redirect_stdout(sys.stderr):
                found.append(getattr(importlib.import_module(module.removesuffix(".py")), name))
        except Exception as error:
            raise rf.SchemaError(
                f"--{option} {given} cannot be loaded ({type(error).__name__}: {error}). "
                "Name a function of a module that is installed or in the working folder.",
                option=option,
            ) from error
    return found


def print_json(result: Any) -> None:
    from relflow_data.writer import jsonable

    print(json.dumps(jsonable(result), indent=2))


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `advance(done, total)`, which takes the counts so far. A total of None is not known yet.

    The bar is drawn on stderr, only on a terminal, and is wiped at the end.
    """
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # rich would send results to stderr with the bar
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
