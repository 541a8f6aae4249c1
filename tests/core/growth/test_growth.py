import copy
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning import Callback

import relflow as rf
from tests.runtime.records import DEVICES, differing, fitted, snapshot


def named(**options):
    fields = {"name": rf.Category(p_unavailable=0.0), "next": rf.Category(mask=True)}
    return rf.Model.xs(d_model=8, batch_size=8, **fields, **options)


def pairs(count):
    return [{"name": f"n{number}", "next": f"n{number // 2}"} for number in range(count)]


def admit(vocabulary, values, datatype=None, strata=rf.Strata.train):
    field = rf.RaggedField.packed(pa.array(values, datatype), rf.Address("name"), np.arange(len(values)))
    labels = rf.Labels.collect(field, exposed=field if strata == rf.Strata.train else None)
    return vocabulary.bind(labels, strata)[labels.ids(field.values)].tolist()


def test_slots_and_counts_follow_a_plain_dictionary():
    vocabulary, random, met = rf.Vocabulary(), np.random.default_rng(0), Counter()
    for _ in range(30):
        values = random.integers(200, size=random.integers(20)).tolist()
        met.update(values)
        assert admit(vocabulary, values, pa.int64()) == [list(met).index(value) for value in values]
    assert vocabulary.labels == tuple(met)
    assert (dict(vocabulary.counts), vocabulary.total) == (met, met.total())
    assert vocabulary.take(torch.tensor([2, 0])).to_pylist() == list(met)[2::-2]
    with pytest.raises(TypeError):
        vocabulary.counts[0] = 1


def test_storage_doubles_and_keeps_the_parameter_and_its_rows():
    vocabulary = rf.Vocabulary()
    table, capacities = vocabulary.table(4), set()
    weight = table.weight
    for label in range(130):
        before = table.rows().detach().clone()
        admit(vocabulary, [label])
        assert table.rows()[:-1].equal(before)
        capacities.add(len(table.weight))
    assert table.weight is weight
    assert sorted(capacities) == [16, 32, 64, 128, 256]


def test_a_rows_first_value_follows_from_its_slot_and_not_from_when_it_came():
    at_once, one_by_one = named(), named()
    at_once.encode(pairs(40), "train")
    for row in pairs(40):
        one_by_one.encode([{**row, "name": row["name"] + "x"}], "train")
    assert at_once.embedder("/name").table.rows().equal(one_by_one.embedder("/name").table.rows())
    assert not at_once.embedder("/name").table.rows()[:20].equal(at_once.embedder("/next").table.rows())


def test_an_unknown_label_has_no_slot_and_a_row_of_zeros():
    vocabulary = rf.Vocabulary()
    admit(vocabulary, ["a"])
    table = vocabulary.table(4)
    slots = admit(vocabulary, ["b", "a"], strata=rf.Strata.predict)
    assert slots == [-1, 0]
    assert table(torch.tensor(slots)).tolist() == [[0.0] * 4, table.weight[0].tolist()]
    assert dict(vocabulary.counts) == {"a": 1}


def test_integers_of_another_width_are_the_same_labels_and_strings_are_an_error():
    vocabulary = rf.Vocabulary()
    admit(vocabulary, [3, 7], pa.int8())
    assert admit(vocabulary, [7, 2**40], pa.int64()) == [1, 2]
    assert admit(vocabulary, [3], pa.uint32(), rf.Strata.predict) == [0]
    assert vocabulary.take(torch.arange(3)).to_pylist() == [3, 7, 2**40]
    for strata in rf.Strata:
        with pytest.raises(rf.DataError, match=r"/name: row 0 has the string '3'.*integer labels"):
            admit(vocabulary, ["3"], strata=strata)


def test_samples_follow_the_exposures():
    vocabulary, counts = rf.Vocabulary(), np.arange(150) % 4 + 1
    admit(vocabulary, np.repeat(np.arange(150), counts))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        drawn = vocabulary.sample(100_000).bincount().numpy()
    assert drawn / 100_000 == pytest.approx(counts / counts.sum(), rel=0.25)


OPTIMIZERS = {
    "default": None,
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, amsgrad=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("optimizer", "accumulate"), [("default", 1), ("default", 3), ("adamw", 3), ("momentum", 1), ("adagrad", 1)]
)
def test_a_fit_that_grows_ends_as_one_that_began_at_full_size(optimizer, accumulate, device):
    growing, reserved = named(), named()
    for address in ("/name", "/next"):
        reserved.embedder(address).vocabulary.reserve(128)
    options = {"optimizer": OPTIMIZERS[optimizer], "accumulate_grad_batches": accumulate, "accelerator": device}
    for model in (growing, reserved):
        fitted(model, pairs(72), shuffle=False, **options)
    assert rf.Category.vocabulary(growing, "/name") == tuple(row["name"] for row in pairs(72))
    torch.testing.assert_close(growing.embedder("/name").table.rows(), reserved.embedder("/name").table.rows())
    torch.testing.assert_close(growing.decoder("/next").table.rows(), reserved.decoder("/next").table.rows())


def test_an_optimizer_with_one_statistic_for_each_row_survives_growth():
    model, untrained = fitted(named(), pairs(72), optimizer=OPTIMIZERS["adafactor"], shuffle=False), named()
    untrained.encode(pairs(72), "train")
    moved = model.embedder("/name").table.rows() - untrained.embedder("/name").table.rows()
    assert moved.isfinite().all()
    assert moved[8:].abs().sum(1).min() > 0


@pytest.mark.parametrize(("optimizer", "sparse"), [("default", True), ("adamw", False)])
def test_the_optimizer_decides_whether_a_table_is_lazy_from_the_first_step(optimizer, sparse):
    seen = []

    class Spy(Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            seen.append(pl_module.embedder("/name").table.weight.grad.is_sparse)

    model = named()
    model.embedder("/name").vocabulary.reserve(4096)  # A small table has a dense gradient either way.
    fitted(model, pairs(24), optimizer=OPTIMIZERS[optimizer], callbacks=Spy())
    assert seen == [sparse] * 3


@pytest.mark.parametrize(("own", "loaded"), [(3, 70), (70, 3), (70, 0), (0, 70), (20, 30)])
def test_loading_resizes_tables_in_either_direction_and_training_goes_on_alike(own, loaded):
    model, source = named(), named()
    model.encode([{"name": number, "next": number} for number in range(own)], "train")
    if loaded:
        fitted(source, pairs(loaded))
    model.load_state_dict(copy.deepcopy(source.state_dict()))
    assert differing(snapshot(model), snapshot(source)) == []
    assert rf.Category.counts(model, "/name") == rf.Category.counts(source, "/name")
    assert differing(*(snapshot(fitted(each, pairs(80)[64:])) for each in (model, source))) == []
