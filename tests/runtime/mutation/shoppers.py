"""Small records, and ways to compare the models that read them."""

import copy
import functools

import torch

import relflow as rf


def shoppers(count=32, prefix="s"):
    return [
        {
            "age": 20 + number % 7,
            "city": f"c{number % 5}",
            "size": "SL"[number % 2],
            "note": f"n{number % 3}",
            "orders": [
                {"sku": f"{prefix}{(number + each) % 6}", "price": 1.5 * each, "lines": [{"tag": f"t{number % 2}"}]}
                for each in range(1 + number % 3)
            ],
            "buys": number % 2 == 0,
        }
        for number in range(count)
    ]


ROWS = shoppers()


def fit(model, rows=ROWS, epochs=2, validate=None, **options):
    return model.fit(rows, validate, max_epochs=epochs, enable_progress_bar=False, accelerator="cpu", **options)


def declare(**fields):
    return rf.Model(
        d_model=16,
        age=rf.Number,
        city=rf.Category,
        size=rf.Enum(labels=["S", "L"]),
        orders=rf.Branch(length=4, sku=rf.Category, price=rf.Number),
        buys=rf.Boolean(mask=True),
        **fields,
    )


@functools.cache
def _trained():
    model = fit(declare())
    model.trainer = None
    return model


def trained():
    return copy.deepcopy(_trained())


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters()}


def changed(before, after):
    """The addresses at which two states differ, where one has a tensor that the other lacks too."""
    return {
        name.split(".")[1]
        for name in {*before, *after}
        if name not in before or name not in after or not torch.equal(before[name], after[name])
    }


def reloaded(model, folder):
    model.save(folder / "model.relflow")
    return rf.Model.load(folder / "model.relflow")
