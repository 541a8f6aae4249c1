"""Records whose fields draw on one set of labels, and a tiny model in which all three datatypes share them."""

import numpy as np

import relflow as rf
from tests.core.masking.models import awake

SKU = {"vocabulary": "sku"}
FIELDS = ("/ask", "/owned", "/orders/sku", "/orders/kind", "/next", "/basket")


def baskets(count=24, prefix="s"):
    """Each row may have labels that no earlier one has, so tables outgrow 16 rows and then 32."""
    random = np.random.default_rng(0)

    def labels(number, size):
        return [f"{prefix}{each}" for each in random.choice(2 * number + 6, size, replace=False)]

    rows = []
    for number in range(count):
        own = labels(number, 6)
        rows.append(
            {
                "ask": own[number % 4],
                "owned": own[2 : 2 + number % 3],
                "orders": [{"sku": sku, "kind": own[0], "price": random.random()} for sku in own[: number % 4]],
                "next": own[number % 6],
                "basket": own[1::2][: (number + 1) % 4],
            }
        )
    return rows


def declared(**changes):
    fields = {
        "ask": rf.Category(**SKU),
        "owned": rf.Set(**SKU),
        "orders": rf.Branch(length=4, sku=rf.Category(**SKU), kind=rf.Cluster(**SKU), price=rf.Number),
        "next": rf.Category(mask=True, **SKU),
        "basket": rf.Set(mask=True, **SKU),
    }
    return rf.Model.xs(**{"d_model": 16, "batch_size": 8, **fields, **changes})


def knowing(rows=None, **changes):
    return awake(declared(**changes), rows or baskets())


def held(row):
    return {row["ask"], *row["owned"], *(order[name] for order in row["orders"] for name in ("sku", "kind"))}


def met(rows):
    return {label for row in rows for label in (*held(row), row["next"], *row["basket"])}


def labels_of(model, address):
    return model.embedder(address).vocabulary.labels


def rows_of(model, address):
    return model.embedder(address).table.rows().detach().clone()


def assert_shared(model, labels, addresses=FIELDS):
    """The fields have exactly these labels in one order, a row for each in every table, and rows that are one."""
    (order,) = {labels_of(model, address) for address in addresses}
    assert sorted(order) == sorted(labels)
    for address in addresses:
        tables = [each for each in model.network.leaves[address].modules() if isinstance(each, rf.Table)]
        assert all(table.size == len(order) and table.rows().any(1).all() for table in tables)
    alike = [address for address in addresses if model.schema.requests[address].type != "cluster"]
    assert len({id(model.embedder(address).table.weight) for address in alike}) == 1
