"""The folder in which `nest` leaves a file for each split. Read whole, it would mix test rows with training rows."""

import logging
import os
from pathlib import Path
from typing import Any

from relflow_data.roles import roles_of

logger = logging.getLogger("relflow")


def split_file(data: Any, split: str) -> Path | None:
    """That split's file, if `data` is such a folder and has one."""
    if not isinstance(data, str | os.PathLike):
        return None
    folder = Path(os.path.expanduser(data))  # noqa: PTH111 (Path.expanduser raises on the name ~$orders.csv.)
    train, file = folder / "train.parquet", folder / f"{split}.parquet"
    return file if file.is_file() and train.is_file() and roles_of(train) else None


def training_file(data: Any) -> Any:
    """The training split of such a folder. Anything else is returned as it is."""
    return split_file(data, "train") or data


def testing_file(data: Any) -> Any:
    """The split of such a folder that training has seen least of. Anything else is returned as it is."""
    for split in ("test", "validate", "train"):
        if file := split_file(data, split):
            logger.info(f"Reading {file}.")
            return file
    return data
