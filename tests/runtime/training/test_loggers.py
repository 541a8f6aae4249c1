"""What Lightning's loggers are told."""

import numpy as np
import pytest
import torch
import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger

import relflow as rf

ROWS = [{"x": n % 5, "lines": [{"price": n % 3}], "w": 1 + n % 2, "y": n % 2 == 0} for n in range(40)]
QUIET = {"max_epochs": 1, "enable_progress_bar": False, "log_every_n_steps": 1}


def small():
    return rf.Model.xs(d_model=8, x=rf.Number, lines=rf.Branch(length=2, price=rf.Number), y=rf.Boolean(mask=True))


def written(folder):
    return yaml.safe_load(next(folder.rglob("hparams.yaml")).read_text())


@pytest.fixture
def mlflow_logger(tmp_path, monkeypatch):
    # Read as MLflow is imported, which the logger does.
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # Lightning calls `set_tracking_uri`, which sets this for the process.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.chdir(tmp_path)
    return MLFlowLogger(tracking_uri=uri)


def test_fit_logs_the_schema_the_fields_and_its_own_settings_but_keeps_them_out_of_checkpoints(tmp_path):
    given = {"learning_rate": 0.02, "dropout": 0.25, "patience": 3, "sample_weight": "w", "monitor": "auc"}
    options = {"logger": CSVLogger(tmp_path), "checkpoint": tmp_path / "kept", "minutes": np.float64(5), **QUIET}
    small().fit(ROWS, ROWS, seed=7, **given, **options)
    expected = given | {"d_model": 8, "seed": 0, "data_seed": 7, "max_epochs": 1, "minutes": 5.0}
    expected |= {"validate": "given data", "fields.lines": "Branch(length=2)", "fields.lines.price": "Number"}
    assert expected.items() <= written(tmp_path).items()
    [file] = (tmp_path / "kept").glob("*.ckpt")
    assert "hyper_parameters" not in torch.load(file, weights_only=True)


def test_a_plain_trainer_logs_them_too_and_nothing_of_an_earlier_fit(tmp_path):
    model = small().fit(ROWS, patience=3, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.5), **QUIET)
    trainer = Trainer(logger=CSVLogger(tmp_path), enable_checkpointing=False, accelerator="cpu", **QUIET)
    trainer.fit(model, datamodule=rf.ArrowDataModule(model, ROWS, 0.2))
    logged = written(tmp_path)
    assert (logged["d_model"], logged["fields.x"], logged["max_epochs"]) == (8, "Number", 1)
    assert logged["learning_rate"] == trainer.optimizers[0].param_groups[0]["lr"] != 0.5
    assert "patience" not in logged


@pytest.mark.filterwarnings("ignore:MLFlow only allows")
def test_mlflow_gets_every_field_and_metric_whatever_their_names_and_a_second_fit_is_not_lost(mlflow_logger, caplog):
    names = ["y", "unit price", "收入", "支出", "a$", "a€", "..", "a/b (%)", "long" * 70]
    rows = [{"x": n % 5, "kind": "ab"[n % 2]} | dict.fromkeys(names, n % 3) for n in range(40)]
    model = rf.Model.xs(
        d_model=8, x=rf.Number, kind=rf.Category(mask=True), **{name: rf.Number(mask=True) for name in names}
    )
    # A callback raises if it cannot find its metric.
    model.fit(rows, rows, logger=mlflow_logger, callbacks=[EarlyStopping("val/收入/rmse")], learning_rate=0.02, **QUIET)
    run = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data
    scores = model.history[-1]["validate"]
    assert (run.params["learning_rate"], run.params["fields.x"]) == ("0.02", "Number")
    assert sum(name.startswith("fields.") for name in run.params) == len(names) + 2
    assert sum(name.startswith("val/") for name in run.metrics) == sum(map(len, scores.values()))
    for logged, address in {"y": "/y", "unit price": "/unit price", "_u6536_u5165": "/收入"}.items():
        assert run.metrics[f"val/{logged}/rmse"] == pytest.approx(scores[address]["rmse"])

    model.fit(rows, rows, logger=mlflow_logger, learning_rate=0.01, **QUIET)
    assert len(model.history) == 2
    assert "give each fit its own" in caplog.text
