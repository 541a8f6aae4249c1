"""What a saved model says about itself. Reading it needs neither torch nor the model's datatypes."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from relflow.errors import ModelFileError
from relflow_data.locations import location
from relflow_runtime.blend.validation import checked_members
from relflow_runtime.storage import archive

#: Raising this takes a step in `migrations.py`, and a folder in `tests/stored`.
FORMAT = 4

History = list[dict[str, Any]]


@dataclass(frozen=True)
class Header:
    """A saved model without its tensors, as it was written. Before format 3, three attributes are None.

    Attributes:
        format: The version of the file's layout.
        schema: What `Schema.to_json` gave, parsed.
        preprocess: The names of the steps that the model was last trained with.
        history: One entry for each epoch.
        description: What `print(model)` showed.
        targets: The addresses of the targets.
        columns: The columns that `predict` reads, each with its Arrow type as text.
        provenance: The model's `provenance`.
        members: The model's `members`.
    """

    format: int
    schema: dict[str, Any]
    preprocess: tuple[str, ...]
    history: History
    description: str | None
    targets: tuple[str, ...] | None
    columns: dict[str, str] | None
    provenance: dict[str, Any] = field(default_factory=dict)
    members: dict[str, Any] = field(default_factory=dict)


def read_header(path: str | os.PathLike[str]) -> Header:
    """What the file from `Model.save` says about itself, once its checksums hold. This does not import torch."""
    file = location(path)
    with archive.blaming(file):
        saved = parse(archive.read_header(file))
        known = saved["format"], dict(saved["schema"]), tuple(saved.get("preprocess", ())), list(saved["history"])
        if "description" not in saved:
            return Header(*known, description=None, targets=None, columns=None)
        described = saved["description"], tuple(saved["targets"]), dict(saved["columns"])
        return Header(*known, *described, dict(saved.get("provenance", {})), checked_members(saved.get("members", {})))


def parse(text: str | bytes) -> dict[str, Any]:
    """A header's JSON, if this relflow knows its format."""
    saved: dict[str, Any] = json.loads(text)
    if saved["format"] > FORMAT:
        raise ModelFileError(
            f"The model has format {saved['format']}, and this relflow reads up to {FORMAT}. Upgrade relflow."
        )
    return saved
