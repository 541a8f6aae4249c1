"""A fit takes a GPU only if it starts, and never MPS."""

import platform
import types

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

import relflow as rf
from tests.runtime.records import DEVICES, customers, fitted, tiny, trainer


@pytest.fixture
def old_driver(monkeypatch):
    """Beneath torch's own Python: NVML lists a GPU, and the CUDA runtime cannot start."""

    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(torch._C, "_cuda_init", fail, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    state = {"_initialized": False, "_cached_device_count": None, "_cudart": types.SimpleNamespace()}
    for name, value in {**state, "_device_count_nvml": lambda: 1}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    assert torch.cuda.is_available()


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(platform, "processor", lambda: "arm")
    MPSAccelerator.is_available.cache_clear()
    yield
    MPSAccelerator.is_available.cache_clear()


def plain_fit(accelerator):
    model = tiny()
    trainer(accelerator=accelerator).fit(model, rf.ArrowDataModule(model, customers()))
    return model


@pytest.mark.parametrize("given", [{}, {"accelerator": "auto"}])
def test_with_an_old_driver_fit_warns_and_uses_the_cpu(old_driver, given, caplog):
    model = tiny().fit(customers(), None, max_epochs=1, enable_progress_bar=False, **given)
    assert model.history == fitted(tiny(), customers()).history
    assert caplog.text.count("Using the CPU") == 1
    assert "too old (found version 11040)" in caplog.text


@pytest.mark.parametrize("fit", [plain_fit, lambda name: fitted(tiny(), customers(), accelerator=name)])
def test_an_old_driver_does_not_disturb_a_fit_on_the_cpu(old_driver, fit, caplog):
    assert len(fit("cpu").history) == 1
    assert "GPU" not in "".join(each.message for each in caplog.records if each.name == "relflow")


def test_asking_for_a_gpu_that_does_not_start_is_an_error(old_driver):
    with pytest.raises(rf.SchemaError, match=r'too old.*accelerator="cpu"'):
        fitted(tiny(), customers(), accelerator="cuda")


def test_a_plain_trainer_is_refused_a_gpu_that_does_not_start(old_driver):
    with pytest.raises(rf.SchemaError, match=r'too old.*accelerator="cpu"'):
        plain_fit("auto")


def test_auto_never_takes_mps(mac):
    assert rf.choose_device().type == DEVICES[-1]
    assert fitted(tiny(), customers(), accelerator="auto").trainer.strategy.root_device.type == DEVICES[-1]


def test_mps_is_refused_with_the_remedy(mac):
    with pytest.raises(rf.SchemaError, match=r'MPS has no float64.*accelerator="cpu"'):
        fitted(tiny(), customers(), accelerator="mps")
    with pytest.raises(rf.SchemaError, match=r'MPS has no float64.*accelerator="cpu"'):
        plain_fit("auto")
