"""What a saved model holds."""

import json
import os
from typing import Any

import relflow as rf
from relflow_tools.scoring import opened


def inspect(model: "rf.Model | str | os.PathLike[str]") -> dict[str, Any]:
    """The model's tree as text, its schema, the columns that it reads, its steps and its history, as JSON values."""
    loaded = opened(model)
    validated = [epoch for epoch in loaded.history if epoch.get("validate_loss") is not None]
    return {
        "description": str(loaded),
        "targets": [str(leaf.address) for leaf in loaded.schema.targets],
        "columns": {column.name: str(column.type) for column in loaded.input_schema()},
        "preprocess": list(loaded.preprocess_names),
        "epochs": len(loaded.history),
        "best_epoch": min(validated, key=lambda epoch: epoch["validate_loss"], default=None),
        "schema": json.loads(loaded.schema.to_json()),
        "history": loaded.history,
    }
