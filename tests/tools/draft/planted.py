"""Small seeded databases whose keys, links and overwritten columns are known."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

KEYS = ("dense", "sparse", "text", "long")
START, DAYS = pd.Timestamp("2022-01-01"), 730


@dataclass
class Planted:
    """Columns are given as `table.column`. `links` has the table that each refers to."""

    tables: dict[str, pd.DataFrame]
    keys: dict[str, list[str]]
    times: dict[str, str | None]
    links: dict[str, str]
    honest: list[str]
    overwritten: list[str]
    meaningless: bool = False
    names: dict[str, str] = field(init=False)

    def __post_init__(self):
        self.names = {}
        for at, (table, rows) in enumerate(self.tables.items()):
            own = self.names[table] = f"t{at}" if self.meaningless else table
            for place, column in enumerate(rows):
                self.names[f"{table}.{column}"] = f"{own}.c{at}x{place}" if self.meaningless else f"{table}.{column}"

    def column(self, name):
        return self.names[name].partition(".")[2]

    def write(self, folder):
        """Gives the arguments that ask `draft` the planted question."""
        folder.mkdir(exist_ok=True)
        for table, rows in self.tables.items():
            named = rows.rename(columns={each: self.column(f"{table}.{each}") for each in rows})
            named.to_parquet(folder / f"{self.names[table]}.parquet", index=False)
        time, target = self.column("questions.asked"), self.column("questions.y")
        return {"questions": self.names["questions"], "time": time, "target": target}


def when(days):
    return START + pd.to_timedelta(np.round(np.asarray(days, float) * 86_400), "s")


def keys_of(kind, count, random, prefix):
    if kind == "dense":
        return np.arange(1, count + 1)
    numbers = random.choice(10**7, count, replace=False) + 1_000
    if kind == "text":
        return np.array([f"{prefix}{each:x}" for each in numbers])
    return numbers + 2**60 if kind == "long" else numbers


def shop(seed, kind="sparse", meaningless=False, customers=700):
    """Will a customer order within 60 days? That depends on their plan and credit, and on whether they have left."""
    random, count = np.random.default_rng(seed), customers
    ids = keys_of(kind, count, random, "c")
    joined, credit = random.uniform(0, 450, count), random.normal(size=count)
    plan = random.choice(["basic", "plus", "pro"], count)
    rate = np.exp(0.4 * credit + 0.6 * (plan == "pro") + random.normal(0, 0.4, count)) / 70
    left = np.where(random.random(count) < 0.25, joined + random.uniform(30, 250, count), DAYS)
    who = np.arange(count).repeat(random.poisson(rate * (left - joined)))
    placed = random.uniform(joined[who], left[who])
    who, placed = who[np.argsort(placed)], np.sort(placed)
    size, stores = len(who), keys_of(kind, 45, random, "s")
    arrives, cancelled = placed + random.uniform(1, 9, size), random.random(size) < 0.06
    orders = pd.DataFrame(
        {
            "order_id": keys_of(kind, size, random, "o"),
            "buyer_customer_id": ids[who],
            "pickup_store_id": random.choice(stores, size),
            "placed": when(placed),
            "channel": random.choice(["web", "app", "phone", "fair"], size),
            "stars": (random.normal(3, 0.8, count)[who] + random.normal(0, 1, size)).round().clip(1, 5),
            "delivered": when(np.where(cancelled | (arrives > DAYS), np.nan, arrives)),
            "stage": np.select([cancelled, arrives > DAYS], ["cancelled", "shipped"], "delivered"),
        }
    )
    products = pd.DataFrame({"product_id": keys_of(kind, 120, random, "p"), "shelf": random.integers(1, 9, 120)})
    of = np.arange(size).repeat(random.integers(1, 4, size))
    items = pd.DataFrame(
        {
            "order_id": orders.order_id.to_numpy()[of],
            "product_id": random.choice(products.product_id, len(of)),
            "quantity": random.integers(1, 7, len(of)),
            "price": random.lognormal(2, 1.5, len(of)).round(2),
        }
    )
    products["sold"] = products.product_id.map(items.groupby("product_id").quantity.sum())
    orders["weight"] = np.bincount(of, items.quantity) * 0.4
    back = random.random(size) < 0.12
    orders["sent_back"] = back
    returns = pd.DataFrame({"order_id": orders.order_id[back], "why": random.choice(["size", "broken"], back.sum())})

    own, everyone = orders.groupby(who), np.arange(count)
    last = pd.Series(placed).groupby(who).max().reindex(everyone)
    spent = np.bincount(who[of], items.quantity * items.price, count)
    edited = random.random(count) < 0.3
    people = pd.DataFrame(
        {
            "id": ids,
            "joined": when(joined),
            "plan": plan,
            "credit": credit,
            "age": random.integers(18, 80, count),
            "region": random.choice(list("NESW"), count),
            "purchases": np.bincount(who, minlength=count) + random.poisson(1, count),
            "spent": spent,
            "by_phone": np.bincount(who, orders.channel == "phone", count),
            "rating": own.stars.mean().round(1).reindex(everyone),
            "tier": np.array(["bronze", "silver", "gold"])[np.searchsorted(np.quantile(spent, [0.85, 0.96]), spent)],
            "medium": own.channel.last().reindex(everyone),
            "usual_store_id": own.pickup_store_id.last().convert_dtypes().reindex(everyone),
            "seen": when(np.minimum(last.fillna(pd.Series(joined)) + random.exponential(5, count), DAYS)),
            "gone": left < DAYS,
            "newest_order_id": own.order_id.last().convert_dtypes().reindex(everyone),
            "updated_at": when(np.where(edited, random.uniform(joined, DAYS), joined)),
            "mail": np.where(edited & (random.random(count) < 0.6), "opted out", "weekly"),
        }
    )
    raised = np.sort(random.uniform(0, DAYS, 1_500))
    caller = (random.random(1_500) * np.searchsorted(np.sort(joined), raised).clip(min=1)).astype(int)
    tickets = pd.DataFrame(
        {
            "customer_id": ids[np.argsort(joined)][caller],
            "raised": when(raised),
            "topic": random.choice(["bill", "login", "parcel"], 1_500),
            "phase": np.where(
                raised + random.exponential(25, 1_500) > DAYS, "open", random.choice(["fixed", "dropped"], 1_500)
            ),
        }
    )
    asked = pd.DataFrame([(at, day) for day in range(300, 661, 60) for at in everyone[joined < day]])
    periods = set(zip(who, placed // 60 * 60, strict=True))
    answers = [each in periods for each in zip(asked[0], asked[1], strict=True)]
    questions = pd.DataFrame({"customer_id": ids[asked[0]], "asked": when(asked[1]), "y": answers})
    questions["came"] = np.where(answers, "yes", "no")
    outlets = pd.DataFrame({"store_id": stores, "floors": random.integers(1, 4, len(stores))})
    changing = [f"customers.{each}" for each in people.columns[6:]]
    return Planted(
        {"customers": people, "orders": orders, "items": items, "products": products, "stores": outlets}
        | {"returns": returns, "tickets": tickets, "questions": questions},
        keys={"customers": ["id"], "orders": ["order_id"], "products": ["product_id"], "stores": ["store_id"]},
        times={"customers": "joined", "orders": "placed", "tickets": "raised", "products": None, "returns": None},
        links={"orders.buyer_customer_id": "customers", "orders.pickup_store_id": "stores", "items.order_id": "orders"}
        | {"items.product_id": "products", "tickets.customer_id": "customers", "questions.customer_id": "customers"},
        honest=[
            *(f"customers.{each}" for each in ("plan", "credit", "age", "region")),
            *("orders.channel", "orders.stars", "orders.weight", "orders.delivered", "items.quantity", "items.price"),
            *("products.shelf", "stores.floors", "tickets.topic"),
        ],
        overwritten=[
            *changing,
            *("orders.stage", "products.sold", "tickets.phase", "questions.came"),
            # Nothing shows that a few small integers under a meaningless name are those of orders.
            *(() if meaningless and kind == "dense" else ("orders.sent_back", "returns.why")),
        ],
        meaningless=meaningless,
    )


def flat(seed, kind="sparse", meaningless=False):
    """The shop as one table of orders with their customer's columns. No table lists the customers."""
    whole = shop(seed, kind).tables
    copied = ["plan", "credit", "purchases", "rating", "gone", "seen"]
    people = whole["customers"][["id", *copied]].rename(columns={"id": "customer_id"})
    sales = whole["orders"].rename(columns={"buyer_customer_id": "customer_id"})
    sales = sales[["customer_id", "placed", "channel", "stars"]].merge(people)
    return Planted(
        {"sales": sales, "questions": whole["questions"].drop(columns="came")},
        keys={},
        times={"sales": "placed"},
        links={},
        honest=["sales.plan", "sales.credit", "sales.channel", "sales.stars"],
        overwritten=[f"sales.{each}" for each in copied[2:]],
        meaningless=meaningless,
    )


def league(seed, kind="sparse", meaningless=False):
    """Does the home side win? A squad is a club's side in one division, and clubs have no time but their last match."""
    random, count, size = np.random.default_rng(seed), 60, 2_400
    ids, budget = keys_of(kind, count, random, "k"), random.normal(size=count)
    strength, home = budget + random.normal(size=count), random.integers(0, count, size)
    away = (home + random.integers(1, count, size)) % count
    divisions = np.array(["youth", "women", "men"])
    played, division = np.sort(random.uniform(0, DAYS, size)), random.choice(divisions, size)
    won = strength[home] - strength[away] + random.logistic(size=size) * 2 > 0
    sides = {"home_club_id": ids[home], "away_club_id": ids[away]}
    matches = pd.DataFrame(sides | {"played": when(played), "home_won": won, "cards": random.integers(0, 9, size)})
    clubs = pd.DataFrame({"club_id": ids, "budget": budget, "home_wins": np.bincount(home, won, count)})
    clubs["active_on"] = when(pd.Series(played).groupby(home).max())
    squads = pd.DataFrame({"club_id": ids.repeat(3), "division": np.tile(divisions, count)})
    squads["players"] = random.integers(15, 30, 3 * count)
    drills = pd.DataFrame({"club_id": ids[away], "division": division, "held": when(random.uniform(0, DAYS, size))})
    questions = pd.DataFrame(sides | {"asked": when(played - 0.1), "y": won})[600:]
    return Planted(
        {"clubs": clubs, "squads": squads, "drills": drills, "matches": matches, "questions": questions},
        keys={"clubs": ["club_id"]} | ({} if meaningless else {"squads": ["club_id", "division"]}),
        times={"clubs": None, "matches": "played", "drills": "held"},
        links={f"{table}.{side}": "clubs" for table in ("matches", "questions") for side in sides},
        honest=["clubs.budget", "squads.players", "matches.home_won", "matches.cards"],
        overwritten=["clubs.home_wins", "clubs.active_on"],
        meaningless=meaningless,
    )


def mistakes(planted, found):
    """How a draft differs from what was planted."""
    names, tables = planted.names, {each.name: each for each in found.tables}
    wrong = [f"{each} is not left out" for each in planted.overwritten if names[each] not in found.left_out]
    wrong += [f"{each}: {found.left_out[names[each]]}" for each in planted.honest if names[each] in found.left_out]
    for table, key in planted.keys.items():
        if list(tables[names[table]].key) != [planted.column(f"{table}.{each}") for each in key]:
            wrong.append(f"{table} has the key {tables[names[table]].key}")
    for table, time in planted.times.items():
        if tables[names[table]].time != (time and planted.column(f"{table}.{time}")):
            wrong.append(f"{table} has the time {tables[names[table]].time}")
    for column, parent in planted.links.items():
        if f"{planted.column(column)} -> {names[parent]}" not in tables[names[column.partition(".")[0]]].links:
            wrong.append(f"{column} does not refer to {parent}")
    for column in planted.honest:
        links = tables[names[column.partition(".")[0]]].links
        wrong += [f"{column} is a link: {each}" for each in links if each.startswith(f"{planted.column(column)} ")]
    return wrong
