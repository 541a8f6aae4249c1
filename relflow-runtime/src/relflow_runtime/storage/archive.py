"""The file that a model is saved in: a ZIP of `model.json` and `state.safetensors`, each with its checksum."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from relflow.errors import ModelFileError, RelflowError
from relflow_data.locations import Location, location, on_disk
from relflow_data.uploads import whole

_HEADER = "model.json"
_STATE = "state.safetensors"
_CHUNK = 2**20
#: The tag of `ir_version`, with which an ONNX file begins.
_ONNX = b"\x08"


def write(path: Location, header: str, tensors: bytes) -> None:
    with whole(path, ModelFileError) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        archive.writestr(zipfile.ZipInfo(_STATE), tensors)


def read(path: Location) -> tuple[bytes, bytes]:
    """The header and the tensors, once their checksums hold."""
    with _opened(path) as archive:
        return archive.read(_HEADER), archive.read(_STATE)


def read_header(path: Location) -> bytes:
    """The header, once both checksums hold. The tensors are never in memory at once."""
    with _opened(path) as archive, archive.open(_STATE) as tensors:
        while tensors.read(_CHUNK):
            pass
        return archive.read(_HEADER)


def refuse_exported(path: str | os.PathLike[str]) -> None:
    """What cannot be read is left for the caller to describe."""
    with suppress(OSError), location(path).open("rb") as file:
        if file.read(1) == _ONNX and not zipfile.is_zipfile(file):
            raise ModelFileError(
                f"{path} is an exported model (ONNX), which can only predict. Open it with "
                "relflow_scoring.Scorer.load, or give the saved model that it was exported from."
            )


@contextmanager
def _opened(path: Location) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise ModelFileError(f"{path} is not a file. Give the path that the model was saved to.")
    refuse_exported(path)
    with blaming(path, zipfile.BadZipFile, EOFError, OSError), on_disk(path) as copy, zipfile.ZipFile(copy) as archive:
        # Members are stored as they are, so a small file cannot unpack into a huge one.
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise zipfile.BadZipFile("it has compressed members")
        yield archive


@contextmanager
def blaming(path: Location, *also: type[Exception]) -> Iterator[None]:
    """Reports the errors that malformed contents cause, and those of `also`, as damage to the file."""
    malformed = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
    try:
        yield
    except RelflowError:
        raise
    except malformed + also as error:
        raise ModelFileError(
            f"{path} is damaged, or is not a saved model ({error!s:.300}). Copy it again or save it again. "
            "A checkpoint is opened with Model.load_from_checkpoint."
        ) from error
