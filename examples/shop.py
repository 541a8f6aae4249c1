"""Writes `customers.csv` and `orders.csv` of an invented shop into the working folder, for the tutorial."""

import csv
import datetime
import random
from pathlib import Path


def main(customers: int = 300) -> None:
    draw, opening = random.Random(0), datetime.datetime(2024, 1, 1)
    people: list[tuple[object, ...]] = [("customer_id", "country")]
    orders: list[tuple[object, ...]] = [("order_id", "customer_id", "placed", "channel", "total")]
    for number in range(customers):
        people.append((f"{number:04}", draw.choice(["DE", "FR", "NL"])))
        # Each customer has a rhythm, and some day stops coming.
        rhythm, day, leaves = draw.uniform(8, 60), draw.uniform(0, 90), min(draw.uniform(60, 700), 300)
        while day < leaves:
            placed = (opening + datetime.timedelta(day)).isoformat(" ", "seconds")
            total = round(draw.lognormvariate(3, 0.6), 2)
            orders.append((len(orders), f"{number:04}", placed, draw.choice(["web", "store"]), total))
            day += draw.gammavariate(3, rhythm / 3)
    for name, rows in {"customers.csv": people, "orders.csv": orders}.items():
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
