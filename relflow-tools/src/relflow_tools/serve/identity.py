"""Which model answered: the SHA-256 of its file."""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import relflow as rf
from relflow_data.locations import asking_once, location, on_disk
from relflow_tools.models.load import AnyModel, is_scorer, predicting_model

if TYPE_CHECKING:
    from relflow_scoring import Scorer

HEADER = "relflow-model"


@asking_once()
def identified(given: AnyModel, accelerator: str | None) -> "tuple[rf.Model | Scorer, str | None]":
    """The model and its identity. One that came from no file has that of the file which `save` would write, if any."""
    before = _digest(given) if isinstance(given, str | os.PathLike) else None
    model = predicting_model(given, accelerator)
    if is_scorer(model):
        return model, model.identity
    if isinstance(given, str | os.PathLike):
        if _digest(given) != before:
            raise rf.ModelFileError(f"{given} changed while it was being loaded. Start the server again.")
        return model, before
    assert isinstance(model, rf.Model)
    with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
        with suppress(rf.ModelFileError), warnings.catch_warnings(action="ignore", category=rf.RelflowWarning):
            model.save(Path(folder, "model"))
        return model, _digest(Path(folder, "model"))


def _digest(path: str | os.PathLike[str]) -> str | None:
    if (file := location(path)).is_file():
        with suppress(OSError), on_disk(file) as copy, copy.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    return None
