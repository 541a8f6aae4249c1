"""The ways to start ranks from a script."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

import relflow as rf
from tests.runtime.processes.visits import Witness, learned, small, visits
from tests.runtime.records import fitted, trainer

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
IMPORTS = "import torch\nfrom tests.runtime.processes.visits import small, visits\n"


@pytest.fixture
def python(tmp_path):
    """Starts Python in the test's folder, and ends whatever it leaves running."""
    started = []

    def start(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3]), **variables}
        environment.pop("MASTER_PORT", None)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        started.append(subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=environment, **options))
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def test_a_script_needs_no_main_guard_and_may_have_used_threads(tmp_path, python):
    (tmp_path / "script.py").write_text(
        f"""{IMPORTS}
print("began", flush=True)
torch.set_num_threads(2)
torch.randn(512, 512, requires_grad=True).exp().matmul(torch.randn(512, 512)).sum().backward()
model = small(d_model=64, batch_size=512).fit(visits(1200), devices=2, accelerator="cpu", max_epochs=1)
print("epochs", len(model.history), "threads", torch.get_num_threads())
"""
    )
    output = output_of(python("script.py", OMP_NUM_THREADS="2"))
    lines = ("began", "Holding out", "/page:", "epoch 1", "epochs 1 threads 2")
    assert [output.count(line) for line in lines] == [1] * len(lines), output
    assert "Warning" not in output


def test_a_plain_trainer_can_spawn_ranks(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT", raising=False)
    spawned, witness = small(), Witness(tmp_path)
    spawning = trainer(devices=2, strategy="ddp_spawn", callbacks=[witness])
    spawning.fit(spawned, rf.ArrowDataModule(spawned, visits(), visits(5)))
    assert_close(spawned.state_dict(), witness.agreed()["state"], rtol=0, atol=0)
    alone = small(batch_size=8)
    trainer().fit(alone, rf.ArrowDataModule(alone, visits(), visits(5)))
    assert_close(learned(spawned), learned(alone), rtol=1e-4, atol=1e-4)


def test_spawned_ranks_leave_nothing_in_the_metrics_of_their_parent(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT", raising=False)
    model, rows = small(spend=rf.Number(mask=True)), visits(8)
    fitted(model, visits(), visits(), devices=2, strategy="ddp_spawn")
    predicted = model.predict(rows).flatten()["spend.value"].to_numpy()
    expected = np.sqrt(np.mean((predicted - [row["spend"] for row in rows]) ** 2))
    assert [model.evaluate(rows)["/spend"]["rmse"] for _ in range(2)] == pytest.approx([expected] * 2, rel=1e-4)


def test_forked_ranks_do_not_share_weights_that_are_in_shared_memory():
    shared, private = (fitted(model, visits(), devices=2) for model in (small().share_memory(), small()))
    assert_close(learned(shared), learned(private), rtol=0, atol=0)


def test_ranks_meet_in_a_temporary_folder_of_any_name(tmp_path, monkeypatch):
    folder = tmp_path / "a b%20é#?"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert len(fitted(small(), visits(8), devices=2).history) == 1


def test_two_torchrun_nodes_train_one_model_and_every_rank_may_save_it(tmp_path, python):
    (tmp_path / "script.py").write_text(
        f"""{IMPORTS}
model = small().fit(visits(), 0.25, num_nodes=2, accelerator="cpu", max_epochs=2)
for _ in range(10):
    model.save("saved/model.rf")
    assert len(type(model).load("saved/model.rf").history) == 2
if torch.distributed.get_rank():
    print("predicted", len(model.predict(visits(3))))
"""
    )
    (tmp_path / "saved").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        python(*torchrun, "--local-addr=127.0.0.1", f"--node-rank={rank}", "script.py", OMP_NUM_THREADS="1", **LOOPBACK)
        for rank in range(2)
    ]
    output = "".join(map(output_of, nodes))
    assert (output.count("Holding out"), output.count("predicted 3")) == (1, 1), output
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["model.rf"]
    forked = fitted(small(), visits(), 0.25, devices=2, max_epochs=2)
    assert_close(learned(rf.Model.load(tmp_path / "saved/model.rf")), learned(forked), rtol=0, atol=1e-6)
