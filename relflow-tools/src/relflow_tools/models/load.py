"""A model from its file, which `Model.save` or `export` wrote, and the target that a flag names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import relflow as rf
from relflow_data.locations import Location, Url, location, on_disk


def target_named(schema: rf.Schema, given: str | None, flag: str) -> rf.RequestBase:
    """`given` is a name or an address. A model's only target needs neither."""
    named = [leaf for leaf in schema.targets if given in (None, leaf.address, leaf.address[1:], leaf.name)]
    if len(named) != 1:
        problem = "The model has several targets" if given is None else f"{given!r} does not name one target"
        raise rf.SchemaError(f"{problem}. Choose with {flag}: {', '.join(leaf.address for leaf in schema.targets)}.")
    return named[0]


if TYPE_CHECKING:
    from relflow_scoring import Scorer

AnyModel: TypeAlias = "rf.Model | Scorer | str | os.PathLike[str]"

#: The tag of `ir_version`, with which an ONNX file begins. A saved model is a ZIP.
_ONNX = b"\x08"


def is_exported(path: str | os.PathLike[str]) -> bool:
    """By its contents. What cannot be read is left for `Model.load` to describe."""
    if _is_file(file := location(path)):
        with suppress(OSError), file.open("rb") as stream:
            return stream.read(1) == _ONNX
    return False


def _is_file(path: Location) -> bool:
    return path.is_file() if isinstance(path, Url) else os.path.isfile(path)  # noqa: PTH113 (pathlib may raise.)


def is_scorer(model: object) -> "TypeGuard[Scorer]":
    """Told without importing torch or onnxruntime, of which a process needs only one."""
    return hasattr(model, "predict_one")


def refuse_exported(model: object) -> None:
    path = isinstance(model, str | os.PathLike) and is_exported(model)
    if path or is_scorer(model):
        raise rf.ModelFileError(
            f"{model if path else 'This'} is an exported model, which only predict, explain, monitor, serve and "
            "inspect take. Give the saved model that it was exported from."
        )


def refuse_absent(model: object) -> None:
    """Without the runtime, a misspelt export would otherwise only bring advice to install it."""
    if isinstance(model, str | os.PathLike) and not _is_file(location(model)):
        raise rf.ModelFileError(f"{model} is not a file. Give the path that the model was saved to.")


def opened(model: "rf.Model | str | os.PathLike[str]", accelerator: str | None = None) -> "rf.Model":
    """The model, on the device that `accelerator` names. Without one it stays where it is: a file's, on the CPU."""
    refuse_exported(model)
    refuse_absent(model)
    loaded = model if isinstance(model, rf.Model) else rf.Model.load(model)
    return loaded if accelerator is None else loaded.to(rf.choose_device(accelerator))


def predicting_model(model_or_path: AnyModel, accelerator: str | None = None) -> "rf.Model | Scorer":
    """As `opened`, but an exported file gives a `relflow_scoring.Scorer`."""
    model = model_or_path
    if isinstance(model, str | os.PathLike) and is_exported(model):
        from relflow_scoring import Scorer

        with as_relflow_errors(), on_disk(location(model)) as file:
            model = Scorer.load(file)
    if not is_scorer(model):
        return opened(model, accelerator)  # type: ignore[arg-type]
    if accelerator not in (None, "auto", "cpu"):
        raise rf.SchemaError(
            f"An exported model runs on the CPU. Leave out --accelerator {accelerator}, or give the saved model."
        )
    return model


@contextmanager
def as_relflow_errors() -> Iterator[None]:
    """The scorer has errors of its own, since it cannot import core's."""
    import relflow_scoring

    try:
        yield
    except relflow_scoring.DataError as error:
        raise rf.DataError(str(error)) from error
    except relflow_scoring.ModelFileError as error:
        raise rf.ModelFileError(str(error)) from error
