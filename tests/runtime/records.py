"""Small seeded customers, and a tiny model of them."""

import numpy as np
import pyarrow as pa
import torch
from lightning import Trainer

import relflow as rf

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def customers(count=48, seed=0, prefix="s"):
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        orders = [
            {"sku": f"{prefix}{random.integers(6)}", "price": float(random.normal()), "late": bool(random.integers(2))}
            for _ in range(random.integers(1, 5))
        ]
        age = float(random.normal())
        rows.append({"id": number, "age": age, "orders": orders, "churns": age > 0})
    return rows


def tiny(length=8, **declared):
    fields = {
        "age": rf.Number,
        "orders": rf.Branch(length=length, sku=rf.Category, price=rf.Number),
        "churns": rf.Boolean(mask=True),
    }
    return rf.Model.xs(**{"d_model": 16, "batch_size": 16, **fields, **declared})


def fitted(model, train, validate=None, **options):
    return model.fit(
        train, validate, **{"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, **options}
    )


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(
        **{"max_epochs": 1, "accelerator": "cpu", "devices": 1, "enable_model_summary": False, **quiet, **options}
    )


def probabilities(table, target="churns"):
    return table.flatten()[f"{target}.probability"].to_numpy()


def predicted(model, rows):
    return probabilities(model.predict(rows))


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def differing(first, second):
    """The keys at which two states are not the same."""
    return sorted(k for k in {*first, *second} if k not in first or k not in second or not first[k].equal(second[k]))


def no_rows():
    return pa.Table.from_pylist(customers(4)).slice(0, 0)
