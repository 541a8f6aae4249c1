"""Draws a small shop's tables, and then the same shop with another future.

A time is a number of days here, and becomes a timestamp, a date or a plain number when the tables are written.
"""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

START = datetime(2024, 1, 1)
LAST_DAY = 40
#: A row's `fraud` is settled this many days after it was approved.
FRAUD_DAYS = 3
TIMES = {"approved", "delivered", "promised", "since", "asked"}
CUSTOMERS, SKUS, SELLERS = 5, 4, 3


@dataclass(frozen=True)
class Shop:
    """`clock` is timestamps, dates, midnights or numbers. A later row of an order may change what is `corrected`."""

    clock: str
    corrected: tuple[str, ...]
    planned: bool
    suffix: str
    tables: dict

    @property
    def daily(self):
        return self.clock in ("dates", "midnights")

    def known(self, time, moment):
        """Whether it was known strictly before the moment. A date is known when its day ends."""
        return time is not None and (time + 1 <= moment if self.daily else time < moment)

    def time_from(self, rng, moment, days):
        """A time that was not known before the moment. Times are coarse, so that many fall exactly on a cutoff."""
        step = 1 if self.daily else 0.5
        first = math.floor(moment) if self.daily else moment
        return first + step * (0 if rng.random() < 0.1 else rng.randrange(int(days / step) + 1))

    def moment(self, day):
        """A day as a spec writes it."""
        return day if self.clock == "numbers" else (START + timedelta(days=day)).isoformat()

    def day(self, cutoff):
        return cutoff if self.clock == "numbers" else (cutoff - START) / timedelta(days=1)

    def write(self, folder):
        for name, rows in self.tables.items():
            table = pa.table({column: self._column(column, [row[column] for row in rows]) for column in rows[0]})
            (pyarrow.csv.write_csv if self.suffix == "csv" else pq.write_table)(table, folder / f"{name}.{self.suffix}")

    def _column(self, name, values):
        if name not in TIMES:
            return pa.array(values)
        if self.clock == "numbers":
            return pa.array(values, pa.float64())
        times = pa.array([None if day is None else START + timedelta(days=day) for day in values], pa.timestamp("s"))
        return times.cast(pa.date32()) if self.clock == "dates" and name != "asked" else times


def draw_shop(rng):
    clock = rng.choice(["timestamps", "timestamps", "dates", "midnights", "numbers"])
    amended = ("amount", "status", "delivered")
    corrected = rng.choice([(), (), amended, (*amended, "customer", "seller")])
    shop = Shop(clock, corrected, rng.random() < 0.5, rng.choice(["parquet", "parquet", "csv"]), {})
    # These rows precede every cutoff. So no table is ever empty, and no column turns into midnights by chance.
    early = -20 if shop.daily else -19.5
    order = _order(rng, shop, 0, early) | {"customer": 0, "delivered": early + 1, "promised": early + 2, "tenure": 1}
    tables = {
        "customers": [{"customer": 0, "region": "north"}],
        "products": [{"sku": 0, "weight": 1}],
        "orders": [order],
        "items": [{"order_id": 0, "sku": 0, "seller": 0, "price": 1}],
        "tiers": [{"seller": 0, "since": early, "tier": 1}],
        "asks": [{"customer": 0, "asked": -17.5}],
    }
    return _continued(rng, replace(shop, tables=tables), 0, asked_from=0)


def with_another_future(rng, shop, moment, cutoff, event=None):
    """The same shop up to the moment. All that became known from then on is drawn anew.

    The questions asked up to `cutoff` stay. So does the order `event`, as it was placed at `cutoff`, with its items.
    """
    old = shop.tables
    orders = [
        _with_another_outcome(rng, shop, row, moment)
        for row in old["orders"]
        if shop.known(row["approved"], moment) or (row["order_id"], row["approved"]) == (event, cutoff)
    ]
    items = [row for row in old["items"] if row["order_id"] in {order["order_id"] for order in orders}]
    tables = {
        "customers": list(old["customers"]),
        "products": [row for row in old["products"] if row["sku"] in {item["sku"] for item in items}],
        "orders": orders,
        "items": items,
        "tiers": [row for row in old["tiers"] if shop.known(row["since"], moment)],
        "asks": [row for row in old["asks"] if row["asked"] <= cutoff],
    }
    # A customer who has been asked about has turned up, even with no order yet.
    seen = {row["customer"] for row in (*orders, *tables["asks"])}
    tables["customers"] = [row for row in tables["customers"] if row["customer"] in seen]
    return _continued(rng, replace(shop, tables=tables), moment, asked_from=cutoff + 0.5)


def _order(rng, shop, order_id, approved):
    return {
        "order_id": order_id,
        # Customers with higher numbers join later.
        "customer": rng.randrange(2 + int(CUSTOMERS * max(approved, 0) / LAST_DAY)),
        "seller": rng.randrange(SELLERS),
        "approved": approved,
        "delivered": None if rng.random() < 0.15 else shop.time_from(rng, approved, rng.choice([2, 2, 7])),
        "promised": shop.time_from(rng, approved, 5),
        "amount": rng.randrange(1, 100),
        "status": rng.choice(["paid", "paid", "paid", "void", None]) if order_id else "paid",
        "fraud": rng.randrange(2),
        "tenure": rng.randrange(12),
        "churned": rng.randrange(2),
    }


def _with_another_outcome(rng, shop, order, moment):
    order, approved = dict(order), order["approved"]
    for name in ("delivered", *([] if shop.planned else ["promised"])):
        if not shop.known(order[name], moment):
            order[name] = None if rng.random() < 0.3 else shop.time_from(rng, max(moment, approved), 8)
    if approved + FRAUD_DAYS >= moment:
        order["fraud"] = rng.randrange(2)
    if approved + order["tenure"] >= moment:
        order |= {"tenure": max(math.ceil(moment - approved), 0) + rng.randrange(9), "churned": rng.randrange(2)}
    return order


def _continued(rng, shop, moment, asked_from):
    """Adds rows that become known from the moment on, anywhere in their files."""
    tables = {name: list(rows) for name, rows in shop.tables.items()}
    left = max(LAST_DAY - moment, 2)

    def add(name, row):
        tables[name].insert(rng.randint(0, len(tables[name])), row)

    def values(name, column):
        return {row[column] for row in tables[name]}

    for _ in range(int(left) + rng.randrange(5)):
        order = _order(rng, shop, max(values("orders", "order_id")) + 1, shop.time_from(rng, moment, left))
        add("orders", order)
        for _ in range(rng.choice([0, 1, 1, 2])):
            sku = rng.randrange(1 + int(SKUS * order["approved"] / LAST_DAY) + 1)
            item = {"order_id": order["order_id"], "sku": sku, "seller": rng.randrange(SELLERS)}
            add("items", item | {"price": rng.randrange(1, 50)})
    for _ in range(15 if shop.corrected else 0):
        order = rng.choice(tables["orders"])
        taken = [row["approved"] for row in tables["orders"] if row["order_id"] == order["order_id"]]
        time = shop.time_from(rng, max(moment, max(taken) + 1), 6)
        other = _order(rng, shop, order["order_id"], time)
        changed = rng.sample(shop.corrected, 2)
        add("orders", order | {name: other[name] for name in ["approved", *changed]})
    for seller in [*range(SELLERS)] * (3 if shop.corrected else 1):
        taken = [row["since"] for row in tables["tiers"] if row["seller"] == seller]
        since = shop.time_from(rng, moment, left * 0.7)
        if not taken or (shop.corrected and since not in taken):
            add("tiers", {"seller": seller, "since": since, "tier": rng.randrange(1, 9)})
    for _ in range(int(left / 2)):
        asked = asked_from + rng.randrange(int(2 * left)) / 2
        add("asks", {"customer": rng.randrange(CUSTOMERS), "asked": asked})
    # The tables without a time were saved at the very end, so they list whoever has turned up by then.
    for customer in sorted(values("orders", "customer") - values("customers", "customer")):
        add("customers", {"customer": customer, "region": rng.choice(["north", "south"])})
    for sku in sorted(values("items", "sku") - values("products", "sku")):
        add("products", {"sku": sku, "weight": rng.randrange(1, 9)})
    return replace(shop, tables=tables)
