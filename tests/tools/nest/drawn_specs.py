"""Draws specs over a drawn shop. Each column is named for what it tries, so that a failure names the leak."""

from tests.tools.nest.drawn_shops import FRAUD_DAYS, LAST_DAY

#: The days on which `train` and `validate` end. Each must outlast the slow answers, or all of its answers are null.
SPLIT_ENDS = {"train": 18, "validate": 37}


class Specs:
    """One spec's choices. Its records are `events` (orders), `customers` (a table with no time) or `groups`."""

    def __init__(self, rng, shop):
        self.rng, self.shop, self.plain = rng, shop, shop.clock == "numbers"
        self.age = "time_ago" if self.plain else "days_ago"
        self.root = rng.choice(["events", "events", "events", "customers", "customers", "groups", "groups", "orders"])
        self.lead = rng.choice([0, 0, 1, 3])
        self.tiers = rng.random() < 0.4
        # Items cannot be joined by their order's customer if a correction may change that.
        self.by_items = "customer" not in shop.corrected
        self.paired = self.root in ("customers", "groups") and self.by_items and rng.random() < 0.35

    def draw(self, inputs, targets):
        """A spec with about that many lists or latest values, and that many targets."""
        spec = {"tables": self._tables(), "cutoffs": self._cutoffs(), "records": self._records(inputs)}
        return spec | {"targets": self._some(self._targets(), targets)}

    def splits(self):
        return {"validate": self.shop.moment(SPLIT_ENDS["train"]), "test": self.shop.moment(SPLIT_ENDS["validate"])}

    def _some(self, choices, count):
        return dict(self.rng.sample(list(choices.items()), min(count, len(choices))))

    def _maybe(self, chance, **choices):
        """Each key with that chance, and then with one of its values."""
        return {key: self.rng.choice(values) for key, values in choices.items() if self.rng.random() < chance}

    def _span(self, days):
        return days if self.plain else f"{days} days"

    def _plus(self, time, days):
        return f"{time} + {days}" if self.plain else f"{time} + {days} * INTERVAL 1 DAY"

    def _between(self, start, stop):
        return f"{stop} - {start}" if self.plain else f"date_diff('hour', {start}, {stop}) / 24"

    def _tables(self):
        shop, rng = self.shop, self.rng

        def table(name, **keys):
            until = {"until": shop.moment(LAST_DAY + 5)} if "time" in keys else {}
            return {"file": f"{name}.{shop.suffix}", **keys, **until}

        derive = {"took": self._between("approved", "delivered"), "slow": "took > 1", "open": "delivered IS NULL"}
        orders = table("orders", key="order_id", time="approved", derive=derive)
        orders |= {"planned": ["promised"]} if shop.planned else {}
        orders |= {"lookup": {"tiers": "seller"}} if self.tiers else {}
        orders |= self._maybe(
            0.3, where=["status = 'paid'", "amount > 20", "coalesce(took, 0) < 4", "NOT open OR amount > 30"]
        )
        of_order = {"lookup": {"orders": "order_id"}, "derive": {"customer": "orders.customer", "took": "orders.took"}}
        # Items are refused a time that a correction can move.
        past = rng.choice(["orders.approved", "orders.approved" if shop.corrected else "orders.delivered"])
        return {
            "customers": table("customers", key="customer"),
            "products": table("products", key="sku"),
            "tiers": table("tiers", key="seller", time="since"),
            "asks": table("asks", time="asked"),
            "orders": orders,
            "items": table("items"),
            "lines": table("items", time="orders.approved", **of_order),
            "past": table("items", time=past, **of_order),
        }

    def _cutoffs(self):
        lead = {"lead": self._span(self.lead)} if self.lead else {}
        if self.root == "events":
            return {"each": "event"} | lead
        if self.root != "orders" and self.rng.random() < 0.35:
            return {"table": "asks", "by": "customer"} | lead
        first, last = self.shop.moment(self.rng.choice([4, 5, 5.5])), self.shop.moment(LAST_DAY)
        return {"from": first, "to": last, "every": self._span(self.rng.choice([3, 4]))} | lead

    def _records(self, count):
        records = {
            "customers": {"table": "customers", "fields": {"region": "region"}},
            "groups": {"table": "orders", "group": "customer", "fields": self._aggregates()},
        }.get(self.root) or {"table": "orders", "fields": self._fields()}
        if self.root != "customers":
            records |= self._maybe(0.2, where=["amount > 20", "delivered IS NULL", "status = 'paid'"])
        if self.paired:
            sold = {"table": "lines", "group": "sku", "fields": {"sold": "sum(price)", "slowest": "max(took)"}}
            listed = {"table": "products", "fields": ["weight"]}
            records["candidates"] = self.rng.choice([sold, sold | {"by": "customer"}, listed])
        lists, latest = self._lists(), self._latest()
        chosen = self._some(lists | latest, count)
        # Without timed rows of their own, nothing would say when a customer or a product began.
        needed = ["orders"] * (self.root == "customers") + ["of_the_product"] * self.paired
        # A plain number is a time only if the spec uses it as one.
        needed += ["by_delivery", *([] if self.shop.planned else ["by_promise"])] * self.plain
        records["lists"] = {name: each for name, each in lists.items() if name in chosen or name in needed}
        return records | {"latest": {name: each for name, each in latest.items() if name in chosen}}

    def _fields(self):
        """Values of one order."""
        fields = {name: name for name in ("delivered", "promised", "took", "slow", "open", "status", self.age)}
        fields |= {
            "undelivered": "delivered IS NULL",
            "late": "delivered > promised",
            "last_news": "coalesce(delivered, approved)",
            "paid_on_delivery": "CASE WHEN delivered IS NOT NULL THEN amount ELSE 0 END",
        }
        tiers = {"tier": "tiers.tier", "tier_since": "tiers.since", "no_tier": "tiers.tier IS NULL"}
        return {"amount": "amount"} | self._some(fields, 4) | self._some(tiers, 2 * self.tiers)

    def _aggregates(self):
        aggregates = {
            "count_delivered": "count(delivered)",
            "count_open": "count(*) FILTER (WHERE delivered IS NULL)",
            "max_delivered": "max(delivered)",
            "max_promised": "max(promised)",
            "sum_took": "sum(took)",
            "last_took": "took",
            "last_status": "status",
            "recent": f"sum(amount) FILTER (WHERE {self.age} < 7)",
            "least_age": f"min({self.age})",
            "amounts": "list(amount ORDER BY delivered, amount)",
        }
        return {"total": "sum(amount)"} | self._some(aggregates, 4) | ({"top": "max(tiers.tier)"} if self.tiers else {})

    def _filter(self, chance, *more):
        filters = ["delivered IS NULL", "delivered IS NOT NULL", "took < 3", "NOT open", "status = 'paid'"]
        return self._maybe(chance, where=[*filters, *more, *(["tiers.tier > 3"] if self.tiers else [])])

    def _orders(self, **keys):
        """A list of the customer's orders."""
        limits = self._maybe(0.5, last=[1, 3]) | self._maybe(0.2, window=[self._span(6)])
        return {"table": "orders", "by": "customer"} | limits | self._filter(0.4, f"{self.age} < 9") | keys

    def _lists(self):
        line = ["price", "took", self.age, {"arrived": "orders.delivered"}, {"total": "orders.amount"}]
        history = {"table": "past", "by": "seller", "last": 3, "fields": line}
        history |= self._maybe(0.3, where=["orders.delivered IS NULL", "took < 3"])
        items = {"table": "items", "by": "order_id", "fields": ["price"], "lists": {"history": history}}
        inner = {"rows": {"fields": self._fields()}}
        lists = {
            "orders": self._orders(fields=self._fields()),
            "more_orders": self._orders(
                fields=self._fields(), by="customer" if self.root in ("customers", "groups") else "seller"
            ),
            "by_delivery": self._orders(fields=self._fields(), time="delivered"),
            "by_seller": self._orders(fields=self._aggregates(), group="seller"),
            "by_seller_with_rows": self._orders(fields=["seller"], group="seller", lists=inner),
            "two_hops": self._orders(fields=["amount"], last=2, lists={"items": items}),
            "with_lines": self._orders(fields=["amount"], lists={"lines": {"table": "lines", "fields": line}}),
            "tiers": self._orders(
                fields=["seller"], latest={"tier": {"table": "tiers", "by": "seller", "value": "tier"}}
            ),
        }
        if self.by_items:
            lists["lines"] = {"table": "past", "by": "customer", "last": 4, "fields": line}
        if not self.shop.planned:
            lists["by_promise"] = self._orders(fields=["amount"], time="promised")
        if self.root in ("events", "orders"):
            lists |= {
                "own_items": items,
                "own_lines": {"table": "lines", "fields": line, "lists": {"history": history}},
            }
        if self.paired:
            lists["of_the_product"] = {"table": "lines", "by": "sku", "last": 2, "fields": line}
        if self.rng.random() < 0.1:
            # A key that changes with time may be refused, but must not leak.
            lists["grouped_by_outcome"] = self._orders(fields=self._aggregates(), group="slow")
            lists["joined_by_outcome"] = self._orders(
                fields=["amount"], lists={"alike": {"table": "orders", "by": "slow", "last": 2, "fields": ["amount"]}}
            )
        return lists

    def _latest(self):
        values = {
            "latest_delivery": "delivered",
            "latest_took": "took",
            "latest_open": "open",
            "latest_status": "status",
        }
        link = {"table": "orders", "by": "customer"}
        return {
            name: link | {"value": value} | self._filter(0.3) | self._maybe(0.2, time=["delivered"])
            for name, value in values.items()
        }

    def _targets(self):
        unit = "time" if self.plain else "days"

        def rows(**keys):
            return {"table": "orders", "by": "customer"} | self._filter(0.3) | keys

        def window(value, **keys):
            return rows(value=value, window=self._span(self.rng.choice([1, 2, 4])), **keys)

        targets = {
            "buys": window("count(*) > 0"),
            "spend": window("sum(amount)"),
            "sellers": window("list(DISTINCT seller)", default=[]),
            "deliveries": window("count(delivered)"),
            "longest": window("max(took)"),
            "arrivals": window("sum(amount)", time="delivered"),
            "next_order": rows(wait=unit) | self._maybe(0.4, window=[self._span(6)]),
            "next_delivery": rows(wait=unit, time="delivered"),
        }
        if self.by_items:
            targets["line_spend"] = {"table": "past", "by": "customer", "window": self._span(5), "value": "sum(price)"}
        if self.paired:
            targets["buys_it"] = {"table": "lines", "window": self._span(5), "value": "count(*) > 0"}
        if self.tiers:
            targets["next_tier"] = window("max(tiers.tier)")
        if self.root == "events":
            own = {
                "is_late": "delivered > promised",
                "duration": "took",
                "never_arrives": "delivered IS NULL",
                "is_large": "amount > 50",
                "is_fraud": {"value": "fraud", "known": self._plus("approved", FRAUD_DAYS)},
                "churn": {"duration": "tenure", "observed": "churned", "known": self._plus("approved", "tenure")},
            }
            targets = self._some(targets, 5) | own
        return targets
