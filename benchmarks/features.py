"""The features that a data scientist would write by hand for LightGBM."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def items(lists: pa.ChunkedArray) -> tuple[pa.Table, np.ndarray]:
    """The items of a column of lists, and the row of each."""
    whole = lists.combine_chunks()
    return pa.Table.from_struct_array(whole.flatten()), pc.list_parent_indices(whole).to_numpy()


def retail(table: pa.Table) -> pd.DataFrame:
    """Twenty-five features: recency, tenure, counts, gaps, spend, products, and four recent windows."""
    nested, row = items(table["invoices"])
    flat, invoice = items(nested["lines"])
    lines = flat.to_pandas().assign(row=row[invoice])
    value = np.bincount(invoice, lines.quantity * lines.price, len(nested))
    every = nested.drop_columns("lines").to_pandas().assign(row=row, value=value)
    bought = every[~every.cancelled]
    bought = bought.assign(gap=-bought.groupby("row").days_ago.diff())
    orders, products = bought.groupby("row"), lines.groupby("row")
    columns = {
        "recency": orders.days_ago.min(),
        "tenure": every.groupby("row").days_ago.max(),
        "invoices": orders.size(),
        "cancellations": every.groupby("row").cancelled.sum(),
        **{f"gap_{name}": orders.gap.agg(name) for name in ("mean", "std", "last")},
        **{f"spend_{name}": orders.value.agg(name) for name in ("sum", "mean", "max", "last")},
        "overdue": orders.days_ago.min() / (orders.gap.mean() + 1),
        "lines": products.size(),
        "products": products.sku.nunique(),
        "price": products.price.mean(),
        "quantity": products.quantity.mean(),
        "home": table["country"].to_pandas() == "United Kingdom",
    }
    for days in (14, 30, 60, 120):
        recent = bought.value.where(bought.days_ago <= days).groupby(bought.row)
        columns |= {f"invoices_{days}": recent.count(), f"spend_{days}": recent.sum()}
    return pd.DataFrame(columns, index=range(len(table)))


def flights(table: pa.Table) -> pd.DataFrame:
    """The flight itself, and summaries of its aircraft's and its airport's latest delays."""
    frame = table.select(["carrier", "origin", "dest", "weekday", "hour", "distance", "duration"]).to_pandas()
    histories = {}
    for name, delay in {"arrivals": "arr_delay", "departures": "dep_delay"}.items():
        flat, row = items(table[name])
        events = histories[name] = flat.to_pandas().assign(row=row)
        each = events.groupby("row")
        frame = frame.assign(
            **{f"{name}_{summary}": each[delay].agg(summary) for summary in ("last", "mean", "median", "max", "size")},
            **{f"{name}_age_{summary}": each.minutes_ago.agg(summary) for summary in ("min", "max")},
            **{f"{name}_late": (events[delay] >= 15).groupby(events.row).mean()},
        )
    departures = histories["departures"]
    own = departures[departures.carrier.to_numpy() == frame.carrier.to_numpy()[departures.row]]
    return frame.assign(carrier_delay=own.groupby("row").dep_delay.mean())


def adult(table: pa.Table) -> pd.DataFrame:
    return table.drop_columns("high_income").to_pandas()
