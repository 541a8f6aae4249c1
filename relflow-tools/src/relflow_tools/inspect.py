"""What a saved or exported model holds."""

import json
import os
from typing import Any

import relflow as rf
from relflow_tools.models.load import AnyModel, is_exported, is_scorer, predicting_model, refuse_absent


def inspect(model: AnyModel) -> dict[str, Any]:
    """The tree as text, the schema, the columns that are read, the steps, provenance, members and history, as JSON.

    `members` is as `Model.members`. An exported model has neither those nor a history, and has an `identity`:
    the SHA-256 of its file.
    """
    refuse_absent(model)
    if isinstance(model, str | os.PathLike):
        facts = _of_exported(predicting_model(model)) if is_exported(model) else _of_file(model)
    else:
        facts = _of_exported(model) if is_scorer(model) else _of_model(model)  # type: ignore[arg-type]
    schema, history = facts.pop("schema"), facts.pop("history")
    validated = [epoch for epoch in history if epoch.get("validate_loss") is not None]
    monitored = bool(validated) and "monitored" in validated[-1]
    validated = [epoch for epoch in validated if "monitored" in epoch or not monitored]
    best = min(validated, key=lambda epoch: epoch["monitored" if monitored else "validate_loss"], default=None)
    return {**facts, "epochs": len(history), "best_epoch": best, "schema": schema, "history": history}


def _of_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """From the header, which spares importing torch. An earlier format's says too little, so its model is loaded."""
    header = rf.read_header(path)
    if header.targets is None:
        return _of_model(rf.Model.load(path))
    return {
        "description": header.description,
        "targets": list(header.targets),
        "columns": header.columns,
        "preprocess": list(header.preprocess),
        "provenance": header.provenance,
        "members": header.members,
        "schema": header.schema,
        "history": header.history,
    }


def _of_exported(scorer: Any) -> dict[str, Any]:
    from relflow_tools.models.exported import Exported

    model = Exported(scorer)
    return {
        "description": str(scorer.manifest.get("description")),
        "targets": [leaf.address for leaf in model.schema.targets],
        "columns": {column.name: str(column.type) for column in model.input_schema()},
        "preprocess": [],
        "provenance": model.provenance,
        "members": {},
        "identity": scorer.identity,
        "schema": scorer.manifest.get("schema"),
        "history": [],
    }


def _of_model(model: "rf.Model") -> dict[str, Any]:
    return {
        "description": str(model),
        "targets": [str(leaf.address) for leaf in model.schema.targets],
        "columns": {column.name: str(column.type) for column in model.input_schema()},
        "preprocess": list(model.preprocess_names),
        "provenance": model.provenance,
        "members": model.members,
        "schema": json.loads(model.schema.to_json()),
        "history": model.history,
    }
