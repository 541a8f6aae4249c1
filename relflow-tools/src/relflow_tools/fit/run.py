"""From a file and a target to a saved model."""

import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import relflow as rf
from relflow_data.column_names import EVERYTHING, named_by
from relflow_data.dialect import Dialect
from relflow_data.locations import Location, asking_once, location
from relflow_data.opener import open_table, training_file
from relflow_data.output_kinds import MODEL
from relflow_data.outputs import check_writable, is_replaceable
from relflow_data.overlap import refuse_overlap
from relflow_data.provenance import training_data_for, validation_data_for
from relflow_data.roles import roles_of
from relflow_data.source import Source
from relflow_tools.fit.checkpoint_folder import CHECKPOINT, checkpointing, folder_for, written
from relflow_tools.infer import infer, load_schema
from relflow_tools.models.load import opened

logger = logging.getLogger("relflow")

_ROWS_TO_PREPROCESS = 50_000
_SECONDS_TO_END = 2.0


@asking_once()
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
    trees: bool = True,
    dialect: Dialect | None = None,
    **options: Any,
) -> rf.Model:
    """Train a model on `data`, save it as `out` and return it.

    Until it is saved, a checkpoint is kept in the folder `<out>.checkpoint`, or for a URL in the working folder.
    Ctrl-C brings that up to date, and saves the best model so far: as `out`, or beside it if that would replace a
    model.

    Args:
        data: Anything that `Model.fit` takes, such as a file or a folder that `nest` wrote.
        out: The model's file.
        target: What to predict. The schema is then inferred, with `keep` and `drop` as for `infer`. Records
            from `nest` that have one target need none.
        schema: A schema or its YAML file, in place of `target`.
        validate: As for `Model.fit`.
        keep: Columns to use although `infer` would leave them out.
        drop: Columns to leave out.
        preprocess: Steps that run on each batch. A schema is inferred from what they return.
        sample_weight: The column of each row's weight. It is no input.
        seed: Decides the first weights, the split and the order.
        resume: Go on from the checkpoint.
        start_from: A model to train further, in place of `target`. What it learned as text is read as text.
        minutes: End within this time, which counts reading and saving too.
        trees: Blend the network with trees, as `Model.fit_trees` does. False gives the network alone.
        dialect: How text files are written.
        **options: For `Model.fit`.
    """
    began, path = time.monotonic(), location(out)
    folder = folder_for(path)
    if start_from is not None and (schema is not None or keep or drop):
        raise rf.SchemaError("--start-from takes its schema from that model. Leave out --schema, --keep and --drop.")
    check_writable(path, MODEL, data, validate, schema)
    if folder.exists() and not folder.is_dir():
        raise rf.SchemaError(f"{folder} is a file, and fit needs that name for a folder. Move it, or change --out.")
    roles = data.roles if isinstance(data, Source) else roles_of(training_file(data))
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
    needed = {*filter(None, [sample_weight]), *(validate.columns if isinstance(validate, rf.Holdout) else ())}
    if declared is None:
        unread = named_by(() if preprocess else [name for name in drop if name not in needed])
        data = open_table(data, split="train", dialect=dialect, unread=unread)
        declared = _inferred(data, target, keep, [*drop, *([sample_weight] if sample_weight else [])], preprocess)
    model = earlier or rf.Model(declared if seed is None else rf.Schema(**declared.model_dump() | {"seed": seed}))
    train = training_data_for(
        model, data, EVERYTHING if preprocess else {*declared.columns, *needed}, bool(preprocess), dialect
    )
    if roles is not None and keep:
        train = dataclasses.replace(train, stated_roles=roles.model_copy(update={"kept": roles.targets}))
    if _is_data(validate):
        validate = validation_data_for(train, validate, dialect)
        if roles is None:  # `Model.fit` checks `nest`'s records itself.
            refuse_overlap(train, validate, EVERYTHING if preprocess else declared.columns)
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
        before, history = written(folder), model.history
        try:
            model.fit(train, validate, checkpoint=folder, resume=resume, trees=trees, **given)
        except KeyboardInterrupt:
            # Only a fit that got as far as a checkpoint has anything to keep. Ranks keep theirs to themselves until
            # the network is trained, and then hand it back with a new history.
            if written(folder) != before and (options.get("devices", 1) == 1 or model.history is not history):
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


def _save_interrupted(model: rf.Model, path: Location) -> None:
    names = (path.with_stem(f"{path.stem}.interrupted{f'-{number}' if number else ''}") for number in itertools.count())
    beside = next(name for name in names if is_replaceable(name, MODEL)) if path.exists() else path
    model.save(beside)
    logger.warning(f"Saved the best model so far as {beside}.")


def _is_data(validate: Any) -> bool:
    """Whether it is rows, and neither a way to hold some out nor a mistake for `Model.fit` to explain."""
    if isinstance(validate, str | rf.Holdout):
        return isinstance(validate, str) and validate != "auto"
    if isinstance(validate, list):
        return all(isinstance(row, Mapping) for row in validate[:1])
    return isinstance(validate, os.PathLike | Source) or hasattr(validate, "schema") or hasattr(validate, "columns")


def _inferred(
    train: Source,
    target: str | Sequence[str],
    keep: Sequence[str],
    drop: list[str],
    steps: Sequence[Callable[..., Any]],
) -> rf.Schema:
    """The schema that `infer` proposes. With steps, for an even spread of the rows as they leave them."""
    shown = train
    if steps:
        spread = train.take(np.arange(0, len(train), len(train) // _ROWS_TO_PREPROCESS + 1))
        shown = dataclasses.replace(open_table(rf.run_steps(spread, list(steps))), stated_roles=train.roles)
    proposal = infer(shown, target, keep=keep, drop=drop)
    for address, reason in proposal.left_out.items():
        logger.info(f"Leaving out {address}: {reason}")
    for address, remark in proposal.remarks.items():
        logger.warning(f"{address}: {remark}")
    return proposal.schema
