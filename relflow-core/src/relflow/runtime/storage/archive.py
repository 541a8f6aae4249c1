"""The file that a model is saved in: a ZIP of `model.json` and `state.safetensors`, each with its checksum."""

import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
from torch import Tensor

from relflow.errors import ModelFileError, RelflowError

_HEADER = "model.json"
_STATE = "state.safetensors"


@contextmanager
def replacing(path: Path, failure: type[RelflowError]) -> Iterator[BinaryIO]:
    """Replaces `path` in one step, so that it is whole even if this fails or several ranks do it at once."""
    partial = path.parent / f".{path.name:.32}.{secrets.token_hex(8)}"
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise failure(f"{path} cannot be written: {error.strerror}. Name a file in a writable folder.") from error
    finally:
        if partial.exists():
            partial.unlink()


def write(path: Path, header: str, state: dict[str, Tensor]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    tensors = safetensors.torch.save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()})
    with replacing(path, ModelFileError) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        archive.writestr(zipfile.ZipInfo(_STATE), tensors)


def read(path: Path) -> tuple[bytes, dict[str, Tensor]]:
    """The header and the tensors, once their checksums hold."""
    if not path.is_file():
        raise ModelFileError(f"{path} is not a file. Pass the path that Model.save was given.")
    try:
        with zipfile.ZipFile(path) as archive:
            # Members are stored as they are, so a small file cannot unpack into a huge one.
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise zipfile.BadZipFile("it has compressed members")
            return archive.read(_HEADER), safetensors.torch.load(archive.read(_STATE))
    except (
        zipfile.BadZipFile,
        safetensors.SafetensorError,
        KeyError,
        EOFError,
        OSError,
        ValueError,
        RuntimeError,
    ) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> ModelFileError:
    return ModelFileError(
        f"{path} is damaged, or is not a saved model ({error!s:.300}). Copy it again or save it again. "
        "A checkpoint is opened with Model.load_from_checkpoint."
    )
