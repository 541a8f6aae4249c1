"""From a file and a target to a saved model."""

import contextlib
import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.output_kinds import MODEL
from relflow_data.outputs import check_writable, is_replaceable
from relflow_data.reading import arrow_dataset, dialect_of, leaf_types, named_by, open_data, retyped
from relflow_data.records_folder import split_file, training_file
from relflow_data.roles import Roles, roles_of
from relflow_data.text.columns import Unread
from relflow_data.text.types import is_text
from relflow_tools.fit.checkpoint_folder import CHECKPOINT, checkpointing, written
from relflow_tools.fit.validation import answers_read, holdout_for, purged, refuse_overlap
from relflow_tools.infer import infer, load_schema
from relflow_tools.models.load import opened
from relflow_tools.models.provenance import remember, remembered_dialect, source_name

logger = logging.getLogger("relflow")

_ROWS_TO_PREPROCESS = 50_000
_SECONDS_TO_END = 2.0


def fit(
    data: Any,
    out: str | os.PathLike[str],
    *,
    target: str | Sequence[str] = (),
    schema: "rf.Schema | str | os.PathLike[str] | None" = None,
    validate: Any = "auto",
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    preprocess: Sequence[Callable[..., Any]] = (),
    sample_weight: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    start_from: "rf.Model | str | os.PathLike[str] | None" = None,
    minutes: float | None = None,
    dialect: Dialect | None = None,
    **options: Any,
) -> rf.Model:
    """Train a model on `data`, save it as `out` and return it.

    Until it is saved, a checkpoint is kept in the folder `<out>.checkpoint`. Ctrl-C brings that up to date,
    and saves the best model so far: as `out`, or beside it if that would replace a model.

    Args:
        data: A file, a folder that `nest` wrote, or anything that `Model.fit` takes.
        out: The model's file.
        target: What to predict. The schema is then inferred, with `keep` and `drop` as for `infer`. Records
            from `nest` that have one target need none.
        schema: A schema or its YAML file, in place of `target`.
        validate: A file, or anything that `Model.fit` takes. By default, the folder's own split, or else a tenth of
            `data`: by time or by entity if the records have those, and otherwise as `rf.Holdout()` picks. If the latest
            cutoffs are held out, training uses only the answers that were known before them.
        keep: Columns to use although `infer` would leave them out.
        drop: Columns to leave out.
        preprocess: Steps that run on each batch. A schema is inferred from what they return.
        sample_weight: The column of each row's weight. It is no input.
        seed: Decides the first weights, the split and the order.
        resume: Go on from the checkpoint.
        start_from: A model to train further, in place of `target`. What it learned as text is read as text.
        minutes: End within this time, which counts reading and saving too.
        dialect: How text files are written.
        **options: For `Model.fit`.
    """
    began, path = time.monotonic(), Path(out)
    folder = path.with_name(f"{path.name}.checkpoint")
    if start_from is not None and (schema is not None or keep or drop):
        raise rf.SchemaError("--start-from takes its schema from that model. Leave out --schema, --keep and --drop.")
    check_writable(path, MODEL, data, validate, schema)
    if folder.exists() and not folder.is_dir():
        raise rf.SchemaError(f"{folder} is a file, and fit needs that name for a folder. Move it, or change --out.")
    automatic = isinstance(validate, str) and validate == "auto"
    if automatic and (file := split_file(data, "validate")):
        logger.info(f"Validating on {file}.")
        validate, automatic = file, False
    data = training_file(data)
    roles = roles_of(data)
    told = bool(target) or (schema is None and roles is not None and bool(roles.targets))
    if start_from is None and (told == (schema is not None) or (schema is not None and (keep or drop))):
        raise rf.SchemaError("Give either --target, with any --keep and --drop, or --schema, or --start-from.")
    if resume and not (folder / CHECKPOINT).exists():
        raise rf.ModelFileError(f"There is no checkpoint in {folder}. Give the same --out, or leave out --resume.")
    declared = load_schema(schema) if isinstance(schema, str | os.PathLike) else schema
    # What a checkpoint or a model was built from holds, whatever `infer` would propose today.
    resumed = resume and declared is None
    earlier = _earlier(folder / CHECKPOINT if resumed else start_from, target, checkpoint=resumed)
    declared = declared if earlier is None else earlier.schema
    # Steps may turn a column into anything, so the schema then says nothing about the file.
    leaves = () if declared is None or preprocess else declared.leaves
    needed = {sample_weight, *(validate.columns if isinstance(validate, rf.Holdout) else ())}

    def unread(name: str) -> bool:
        unused = named_by(drop)(name) if declared is None else "/" not in name and name not in declared.columns
        return unused and not preprocess and name not in needed

    train = _read_for(leaves, earlier, data, dialect, unread)
    if declared is None:
        shown = _preprocessed(train, preprocess) if preprocess else train
        if preprocess and roles is not None:
            shown = shown.replace_schema_metadata(roles.attached(shown.schema).metadata)
        proposal = infer(shown, target, keep=keep, drop=[*drop, *([sample_weight] if sample_weight else [])])
        for address, reason in proposal.left_out.items():
            logger.info(f"Leaving out {address}: {reason}")
        for address, remark in proposal.remarks.items():
            logger.warning(f"{address}: {remark}")
        declared = proposal.schema
    elif roles is not None:
        _refuse_answers_as_inputs(declared, roles)
    dialect_read = dialect_of(train)
    if roles is not None and (automatic or isinstance(validate, rf.Holdout)):
        answers = [name for name in answers_read(roles, declared, bool(preprocess)) if name != sample_weight]
        # A reader can be read only once.
        train = pa.table(train) if isinstance(train, pa.RecordBatch | pa.RecordBatchReader) else train
        holdout = holdout_for(_dataset(train), roles, answers) if automatic else validate
        train, validate = purged(train, holdout, roles, answers)
    elif automatic:
        validate = rf.Holdout()
    elif isinstance(validate, str | os.PathLike):
        names = None if preprocess else {*declared.columns, sample_weight}
        trained = _dataset(train, names)
        # Validation data must be read in the training data's types.
        types = pa.schema([column for column in trained.schema if names is None or column.name in names])
        validate = split_file(validate, "validate") or validate
        validate = open_data(validate, types=types, dialect=dialect, remembered=dialect_read)
        refuse_overlap(trained, _dataset(validate), roles, None if preprocess else declared.columns)
    elif _is_table(train) and _is_table(validate) and not isinstance(validate, rf.Holdout):
        read = None if preprocess else set(declared.columns)
        # Data that does not convert is for `Model.fit` to refuse, which names the row.
        with contextlib.suppress(pa.ArrowException, OverflowError):
            refuse_overlap(_dataset(train, read), _dataset(validate, read), roles, read)
    model = earlier or rf.Model(declared if seed is None else rf.Schema(**declared.model_dump() | {"seed": seed}))
    remember(model, roles, dialect_read)
    targets = ", ".join(leaf.address for leaf in model.schema.targets)
    inputs = sum(not leaf.always_hidden for leaf in model.schema.leaves)
    logger.info(f"Learning to predict {targets or 'nothing'} from {inputs:,} field{'s' * (inputs != 1)}.")
    if minutes is not None:
        # A moment for saving and leaving. With no time left, a fit still takes a step.
        options["minutes"] = (
            max(minutes - (time.monotonic() - began + _SECONDS_TO_END) / 60, 1e-6) if minutes > 0 else minutes
        )
    with checkpointing(folder, resume):
        given = {"preprocess": list(preprocess), "sample_weight": sample_weight, "seed": seed, **options}
        before = written(folder)
        try:
            model.fit(train, validate, checkpoint=folder, resume=resume, **given)
        except KeyboardInterrupt:
            # Only a fit that got as far as a checkpoint has anything to keep, and ranks keep theirs to themselves.
            if written(folder) != before and options.get("devices", 1) == 1:
                _save_interrupted(model, path)
            raise
        check_writable(path, MODEL)  # A file may have come there during the fit.
        model.save(path)
    return model


def _earlier(source: Any, target: str | Sequence[str], checkpoint: bool) -> rf.Model | None:
    """The model to go on from, if there is one. It must have any `target` that is named."""
    if source is None:
        return None
    model = rf.Model.load_from_checkpoint(source) if checkpoint else opened(source)
    known = [str(leaf.address) for leaf in model.schema.targets]
    for name in [target] if isinstance(target, str) else target:
        if not any(name in (leaf.name, leaf.address, leaf.address[1:]) for leaf in model.schema.targets):
            raise rf.SchemaError(
                f"That model predicts {', '.join(known)}, and not {name!r}. Leave out --target, or start anew."
            )
    return model


def _refuse_answers_as_inputs(schema: rf.Schema, roles: Roles) -> None:
    for leaf in schema.leaves:
        keys = [key for node in (*reversed(leaf.ancestors[:-1]), leaf) for key in node.source_keys]
        if keys and keys[0] in roles.targets and not (leaf.always_hidden or leaf.reconstructed):
            raise rf.SchemaError(
                f"{leaf.address} is an input, but the records say that it is a target, known only after the cutoff. "
                "Take it out of the schema, or give it mask: true."
            )


def _save_interrupted(model: rf.Model, path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.interrupted{f'-{number}' if number else ''}") for number in itertools.count())
    beside = next(name for name in names if is_replaceable(name, MODEL)) if path.exists() else path
    model.save(beside)
    logger.warning(f"Saved the best model so far as {beside}.")


def _read_for(
    leaves: Sequence[rf.RequestBase], earlier: rf.Model | None, data: Any, dialect: Dialect | None, unread: Unread
) -> Any:
    """The data, with text where `earlier` learned text, and the type that a field takes where it refuses the guess."""
    held: list[logging.LogRecord] = []
    remembered = remembered_dialect(earlier) if earlier else None
    notes = logging.getLogger("relflow.data.numbers")  # A second reading makes its notes untrue.
    notes.addFilter(held.append)  # type: ignore[arg-type]
    try:
        guessed = open_data(data, dialect=dialect, remembered=remembered, unread=unread)
    finally:
        notes.removeFilter(held.append)  # type: ignore[arg-type]
    if guessed is data:
        return data
    types = dict(leaf_types(pa.struct(guessed.schema)))
    learned = leaf_types(pa.struct(earlier.input_schema(targets=True))) if earlier else ()
    text = [name for name, kind in learned if is_text(kind) and name in types and not is_text(types[name])]
    quoted: dict[str, pa.DataType] = {}
    for leaf in leaves:
        name = source_name(leaf)
        if name in types and leaf.extension.accepts(pa.string()) and _refuses(leaf, types[name]):
            text.append(name)
        elif name in types and is_text(types[name]) and _refuses(leaf, types[name]):
            taken = [kind for kind in (pa.float64(), pa.bool_()) if not _refuses(leaf, kind)]
            quoted |= {name: taken[0]} if taken else {}
    if text or quoted:
        dialect = dataclasses.replace(dialect or Dialect(), text=(*(dialect.text if dialect else ()), *text))
        wanted = pa.schema(retyped(pa.struct(guessed.schema), quoted | dict.fromkeys(text, pa.string())))
        return open_data(data, types=wanted if quoted else None, dialect=dialect, remembered=remembered, unread=unread)
    for record in held:
        notes.handle(record)
    return guessed


def _refuses(leaf: rf.RequestBase, guessed: pa.DataType) -> bool:
    """A datatype may take floats only if they are whole, and a column of a text file is floats only if some are not."""
    if not leaf.extension.accepts(guessed):
        return True
    if pa.types.is_floating(guessed):
        try:
            rf.Model.xs(value=type(leaf)).encode([{"value": 0.5}], rf.Strata.train)
        except rf.RelflowError as error:
            return isinstance(error, rf.DataError)
    return False


def _is_table(data: Any) -> bool:
    """Whether it can be read more than once."""
    return isinstance(data, str | os.PathLike | list | ds.Dataset) or hasattr(data, "columns")


def _dataset(data: Any, needed: set[Any] | None = None) -> Any:
    if needed is not None and hasattr(data, "iloc"):
        # A pandas frame converts whole, so a column that nobody asked for could fail it.
        data = data[[name for name in data.columns if name in needed]]
    if isinstance(data, str | os.PathLike | ds.Dataset):
        return arrow_dataset(data)
    return ds.dataset(pa.Table.from_pylist(data) if isinstance(data, list) else pa.table(data))


def _preprocessed(train: Any, steps: Sequence[Callable[..., Any]]) -> pa.Table:
    """An even spread of the rows, as the steps leave them."""
    dataset = _dataset(train)
    rows = dataset.count_rows()
    table = dataset.take(list(range(0, rows, rows // _ROWS_TO_PREPROCESS + 1))) if rows else dataset.head(0)
    return rf.run_steps(table, list(steps))
