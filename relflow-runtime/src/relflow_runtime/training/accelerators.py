"""Chooses between the CPU and a GPU, and refuses a device that cannot run the model."""

import os

import torch
from lightning import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry, MPSAccelerator

from relflow.errors import SchemaError, closest, logger

_NAMES = ("auto", "cpu", "cuda", "gpu")
_NO_MPS = "Apple's MPS has no float64, in which the model keeps its scales and metrics. Pass"
_NEEDS_DRIVER = "Install a driver and a build of torch that match"


def choose_device(accelerator: str = "auto") -> torch.device:
    """The device that `fit(accelerator=)` would train on, to pass to `model.to`.

    Args:
        accelerator: "cpu"; "cuda", which is an error without a GPU that works; or "auto", for such a GPU if any.
    """
    return torch.device(_chosen(accelerator, 1))


def for_trainer(accelerator: object, devices: object) -> object:
    """The Trainer's `accelerator=`, for what `fit` was given. Lightning's own "auto" would take any GPU, or MPS."""
    if not isinstance(accelerator, str) or (accelerator in AcceleratorRegistry and accelerator not in (*_NAMES, "mps")):
        return accelerator
    return _chosen(accelerator, devices if isinstance(devices, int) and devices > 0 else 1)


def _chosen(accelerator: str, devices: int) -> str:
    if accelerator == "mps":
        raise _use_the_cpu(_NO_MPS)
    if accelerator not in _NAMES:
        problem = f"is none of auto, cpu and cuda.{closest(accelerator, _NAMES)}"
        raise SchemaError.of_option("accelerator", problem, accelerator)
    if accelerator == "cpu" or (accelerator == "auto" and torch.cuda.device_count() < devices):
        return "cpu"
    reason = disown_unusable_gpu() if torch.cuda.device_count() else "torch finds none"
    if reason is None:
        return "cuda"
    if accelerator != "auto":
        raise _use_the_cpu(f"The accelerator {accelerator!r} needs a GPU ({reason}). {_NEEDS_DRIVER}, or pass")
    logger.warning(f"Using the CPU, since the GPU does not start ({reason}). {_NEEDS_DRIVER}.")
    return "cpu"


def _use_the_cpu(advice: str) -> SchemaError:
    """An error that ends `advice` with the argument, or the flag, that chooses the CPU."""
    return SchemaError(
        f'{advice} accelerator="cpu".', option="accelerator", command_message=f"{advice} --accelerator cpu."
    )


def disown_unusable_gpu() -> str | None:
    """Start CUDA if there is a GPU. If that fails, make `torch.cuda.is_available()` say no, and return the reason.

    Lightning has it ask NVML alone, which says yes for a driver that is too old. Even a fit on the CPU would then
    fail, where Lightning saves the GPU's random state. A process that has started CUDA cannot fork ranks.
    """
    if torch.cuda.device_count():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
            return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return None


def check(trainer: Trainer) -> None:
    """Call it in the process that runs the model, before the model goes to the Trainer's device."""
    if isinstance(trainer.accelerator, MPSAccelerator):
        raise _use_the_cpu(_NO_MPS)
    if (problem := disown_unusable_gpu()) and trainer.strategy.root_device.type == "cuda":
        raise _use_the_cpu(f"The Trainer chose a GPU that does not start ({problem}). {_NEEDS_DRIVER}, or pass")
