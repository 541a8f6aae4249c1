"""A program imports only what it uses, and cannot tell that some imports were put off."""

import subprocess
import sys
from importlib.metadata import version

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relflow import deferred_imports

UNUSED = {"torchmetrics", "torch._dynamo", "sympy", "scipy", "matplotlib", "sklearn", "lightgbm", "onnx", "duckdb"}
COMMAND = """
import sys
from relflow.cli.main import build
assert not build()(sys.argv[1:], standalone_mode=False)
"""
PREDICT = "import relflow as rf; rf.Model.load('m.relflow').predict([{'x': 1.0, 'kind': 'a'}])"
SPEC = "{tables: {rows: {file: rows.parquet, key: x}}, records: {table: rows, fields: [kind]}}"

LATE_USE = """
import builtins, gc, sys, torch
before = builtins.__import__, dict(vars(torch.compiler))
import relflow, lightning, tensordict
from relflow_runtime.training.optimizer import LazyAdamW
assert not {"torchmetrics", "torch._dynamo"} & set(sys.modules)
assert builtins.__import__ is before[0] and before[1].items() <= vars(torch.compiler).items() and gc.isenabled()
assert type(lightning.__loader__) is type(tensordict.__spec__.loader) is type(torch.__loader__)

class Plain(lightning.LightningModule):
    def validation_step(self, batch):
        self.log("mean", batch)

def validate(module):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    return trainer.validate(module, torch.utils.data.DataLoader(torch.tensor([1.0, 2.0, 6.0])), verbose=False)[0]

assert validate(Plain()) == {"mean": 3.0}

import torchmetrics

class WithMetrics(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.most, self.several = torchmetrics.MaxMetric(), torchmetrics.MetricCollection([torchmetrics.SumMetric()])

    def validation_step(self, batch):
        self.most(batch), self.several(batch)
        self.log("most", self.most)
        self.log_dict(self.several)

assert validate(WithMetrics()) == {"most": 6.0, "SumMetric": 9.0}
assert validate(torch.compile(Plain(), backend="eager")) == {"mean": 3.0}

def doubled(values):
    return torch.vmap(lambda each: each.apply(lambda tensor: tensor * 2))(values)["a"]

values = tensordict.TensorDict({"a": torch.arange(3.0)}, [3])
assert torch.compile(doubled, backend="eager", fullgraph=True)(values).tolist() == [0, 2, 4]

from lightning.pytorch.trainer.connectors.logger_connector import result
assert result._ResultMetric.__bases__ == (torchmetrics.Metric,)
assert result._ResultCollection.log._torchdynamo_disable
assert LazyAdamW.state_dict is torch.optim.Optimizer.state_dict
assert torch._dynamo.trace_rules.is_callable_allowed(torch._C._functorch._add_batch_dim)
for module in [each for name, each in sys.modules.items() if name.startswith("lightning.")]:
    assert not [each for each in vars(module).values() if getattr(each, "__name__", "") == "Placeholder"], module
"""


DISABLED_FUNCTION = """
import sys, torch
from relflow import deferred_imports
namespace = {"torch": torch, "__name__": "tensordict.later"}
with deferred_imports._importing_tensordict():
    exec("@torch.compiler.disable\\ndef doubled(value): return 2 * value", namespace)
assert namespace["doubled"](2) == 4 and "torch._dynamo" not in sys.modules
import torch._dynamo
assert namespace["doubled"](2) == 4 and namespace["doubled"]._torchdynamo_disable
"""


def loaded(program, *arguments, folder=None):
    command = [sys.executable, "-c", f"{program}\nimport sys; print(); print(*sys.modules)", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


@pytest.fixture
def folder(tmp_path):
    rows = [{"x": row / 7, "kind": "abc"[row % 3], "y": row % 3 == 0} for row in range(120)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    return tmp_path


def test_fitting_and_predicting_import_no_library_that_they_do_not_use(folder):
    fit = "fit rows.parquet --target y --no-trees --epochs 1 --accelerator cpu --out m.relflow"
    assert not UNUSED & loaded(COMMAND, *fit.split(), folder=folder)
    assert not UNUSED & loaded(COMMAND, "predict", "m.relflow", "rows.parquet", "--out", "p.parquet", folder=folder)
    assert not UNUSED & loaded(PREDICT, folder=folder)
    assert not {*UNUSED, "torch"} & loaded(COMMAND, "inspect", "m.relflow", folder=folder)


def test_help_imports_no_heavy_library():
    assert not {*UNUSED, "torch", "pandas"} & loaded(COMMAND, "--help")


def test_nesting_imports_duckdb_alone(folder):
    (folder / "spec.yaml").write_text(SPEC)
    assert {*UNUSED, "torch"} & loaded(COMMAND, "nest", "spec.yaml", "--out", "n.parquet", folder=folder) == {"duckdb"}


def test_logging_metrics_and_compiling_work_after_their_imports_were_put_off():
    loaded(LATE_USE)


def test_another_release_of_lightning_is_imported_the_usual_way():
    assert version("lightning").startswith(deferred_imports.LIGHTNING)
    program = "from relflow import deferred_imports; deferred_imports.LIGHTNING = '0.'; import lightning"
    assert {"torchmetrics", "torch._dynamo"} <= loaded(program)


def test_a_function_that_tensordict_keeps_from_the_compiler_does_not_import_it():
    """tensordict has had such a function since 0.16."""
    assert "torch._dynamo" in loaded(DISABLED_FUNCTION)
