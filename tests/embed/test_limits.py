"""Training at its limits: counts too large to replay, a loss that never falls, and nowhere to cache compiled code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import relflow_embed
from relflow_embed import read_snapshot, run_embed_train
from tests.embed.corpus import planted, planted_spec, purity, spec_for

UNCACHED = """
import sys
import pyarrow as pa
import relflow_embed.run
from relflow_embed.engine.text_index import TextIndex

assert relflow_embed.__file__.startswith(sys.argv[1])
texts = pa.array(["a", "b"], pa.large_string())
print(*TextIndex(texts).find(texts[1:]))
"""


def multiplied(folder, factor, **compute):
    pairs, counts = planted()
    column = pa.array(np.array(pairs["count"]) * factor)
    return spec_for(folder, pairs.set_column(pairs.column_names.index("count"), "count", column), counts, **compute)


def test_huge_counts_train_as_the_small_ones_that_fit_the_budget(tmp_path, caplog):
    small = multiplied(tmp_path, 1, max_updates=190_000)
    assert run_embed_train(small)["count_scale"] == 1
    assert "embed_max_updates" not in caplog.text
    _, expected = read_snapshot(small.output)
    result = run_embed_train(huge := multiplied(tmp_path, 2.0**40, max_updates=190_000))
    assert (result["count_scale"], result["pairs_trained"]) == (2.0**-40, 190_000)
    assert "multiplied by 9.09e-13 to make 1.9e+05. params.compute.embed_max_updates" in caplog.text
    np.testing.assert_array_equal(read_snapshot(huge.output)[1], expected)
    assert purity(huge) > 0.95


def test_without_a_budget_in_the_manifest_huge_counts_get_the_default(tmp_path, caplog):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_embed_train(multiplied(tmp_path, 1e25), progress=stop)
    assert "make 1.9e+30 updates" in caplog.text
    assert "to make 2e+09" in caplog.text


@pytest.mark.parametrize(
    ("offset", "negatives", "rate", "warned"),
    [(5, 1, 1e-4, False), (0, 5, 0.025, False), (0, 100, 1, True), (5, 100, 1, True)],
)
def test_a_loss_is_judged_against_that_of_untrained_vectors(tmp_path, caplog, offset, negatives, rate, warned):
    result = run_embed_train(planted_spec(tmp_path, score_offset=offset, negatives=negatives, learning_rate=rate))
    untrained = -np.log(1 / (1 + np.exp(offset))) - negatives * np.log(1 / (1 + np.exp(-offset)))
    assert (result["loss"] > untrained) == ("above that of untrained" in caplog.text) == warned, result["loss"]


def test_every_kernel_loads_where_no_cache_folder_can_be_made(tmp_path):
    # A file in the way stops even root from making a folder.
    copy = tmp_path / "relflow_embed"
    shutil.copytree(Path(relflow_embed.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {file.parent for file in copy.rglob("*.py")}:
        (folder / "__pycache__").touch()
    environment = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    environment |= {"HOME": str(copy / "__pycache__"), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", UNCACHED, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout == "1\n", done.stderr
