"""Data workers encode ahead of the model, and teach it nothing by doing so."""

from collections import Counter

import pytest
from torch.testing import assert_close

import relflow as rf
from tests.core.processes.visits import learned, small, visits
from tests.core.runtime.records import fitted, trainer


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_the_weights_of_no_workers(start, workers):
    def run(**options):
        model = small(page=rf.Category(p_unavailable=0.3), tags=rf.Set(p_unavailable=0.3))
        trainer().fit(model, rf.ArrowDataModule(model, visits(), **options))
        return learned(model)

    assert_close(run(num_workers=workers, multiprocessing_context=start), run(), rtol=0, atol=0)


def test_prefetching_admits_and_counts_nothing():
    rows, model = visits(), small()
    batches = list(rf.ArrowDataModule(model, rows, num_workers=2).train_dataloader())
    assert len(batches) == 12
    assert_close(learned(model), learned(small()), rtol=0, atol=0)
    fitted(model, rows, num_workers=2, shuffle=False, max_steps=2)
    assert rf.Category.counts(model, "/page") == Counter(row["page"] for row in rows[:8])


def test_bad_data_in_a_worker_is_raised_as_it_is_without_workers():
    rows, messages = visits(), []
    rows[13]["spend"] = float("inf")
    for workers in (0, 2):
        with pytest.raises(rf.DataError, match="row 13") as caught:
            fitted(small(), rows, num_workers=workers)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_batch_that_cannot_leave_its_worker_is_an_error_and_not_a_hang(scalar):
    with pytest.raises(rf.PluginError, match=r"TensorField.*top level"):
        fitted(small(spend=scalar().components["Request"]), visits(), num_workers=1)
