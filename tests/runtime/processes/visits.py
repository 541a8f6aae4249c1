"""Records whose labels keep coming, a tiny model of them, and a way to look inside each rank."""

import numpy as np
import pyarrow as pa
import torch
from lightning import Callback

import relflow as rf


def visits(count=48):
    """Nearly every row has new labels, so tables outgrow 16 rows and then 32."""
    random = np.random.default_rng(0)
    return [
        {
            "page": f"p{97 * number % 1000}",
            "tags": [f"t{number}", f"t{number // 3}"],
            "shop": f"s{number % 40}",
            "spend": float(number + random.normal()),
            "next": f"n{number % 37}",
        }
        for number in range(count)
    ]


def small(**declared):
    fields = {
        "page": rf.Category(p_unavailable=0),
        "tags": rf.Set(p_unavailable=0),
        "shop": rf.Cluster(p_unavailable=0),
        "spend": rf.Number,
        "next": rf.Category(mask=True),
    }
    return rf.Model.xs(**{"d_model": 16, "batch_size": 4, **fields, **declared})


def familiar(table, encoding_context):
    """A step whose result changes from the first epoch to the second."""
    known = [float(page in encoding_context["/page"]) for page in table["page"].to_pylist()]
    return table.drop_columns("spend").append_column("spend", pa.array(known))


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def learned(model):
    """The state without its allocation: no capacities and no spare rows."""
    state = {name: value.clone() for name, value in model.state_dict().items() if not name.endswith("capacity")}
    for name, module in model.named_modules():
        if isinstance(module, rf.Table):
            state[f"{name}.weight"] = state[f"{name}.weight"][: module.size]
    return state


class Witness(Callback):
    """Keeps what each rank holds when training ends, and the size of one table after every batch."""

    def __init__(self, folder):
        self.folder = folder
        self.capacities = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.capacities.append(len(pl_module.embedder("/page").table.weight))

    def on_train_end(self, trainer, pl_module):
        seen = {"state": pl_module.state_dict(), "capacities": self.capacities, "steps": trainer.global_step}
        torch.save(seen, self.folder / f"rank{trainer.global_rank}.pt")

    def agreed(self):
        """What both ranks held, which must be the same to the last bit."""
        first, second = (torch.load(self.folder / f"rank{rank}.pt") for rank in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        return first
