"""Writes `sales.csv` of an invented grocer into the working folder, for the guide to recommending products."""

import csv
import datetime
import random
from pathlib import Path


def main(customers: int = 150, products: int = 300) -> None:
    draw, opening = random.Random(0), datetime.datetime(2024, 1, 1)
    skus, popularity = [f"P{number:03}" for number in range(products)], [1 / (n + 1) for n in range(products)]
    rows: list[tuple[object, ...]] = [("customer_id", "basket_id", "time", "sku", "quantity")]
    baskets = 0
    for number in range(customers):
        # Each customer buys a few favourites again and again, in larger amounts, and tries what is popular.
        favourites, day = draw.sample(skus, 6), draw.uniform(0, 30)
        while day < 220:
            baskets += 1
            time = (opening + datetime.timedelta(day)).isoformat(" ", "seconds")
            lines = dict.fromkeys(draw.choices(skus, popularity, k=2), 1)
            lines |= {sku: draw.randint(1, 3) for sku in favourites if draw.random() < 0.5}
            rows += [(f"C{number:03}", baskets, time, sku, quantity) for sku, quantity in lines.items()]
            day += draw.gammavariate(3, 6)
    with Path("sales.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
