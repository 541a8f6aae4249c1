"""Any sequence of changes, fits, saves and loads keeps the rules."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import relflow as rf
from tests.runtime.mutation.shoppers import ROWS, changed, fit, reloaded, shoppers, state, trained, weights

FIELDS = {
    "/city": rf.Category(),
    "/age": rf.Number(),
    "/note": rf.Cluster(),
    "/orders/sku": rf.Category(),
    "/orders/lines": rf.Branch(length=2, tag=rf.Category),
}
ADDRESSES = st.sampled_from(list(FIELDS))
OPTIONS = st.sampled_from(
    [{"mask": True}, {"mask": False}, {"mask": 0.3}, {"active": False}, {"active": True}, {"embed": True}]
)


def apart_from_paths(tensors, targets):
    """Less the direct paths to `targets`, which the labels of other fields hold for them."""
    return {name: each for name, each in tensors.items() if not any(f".counts.{to}." in name for to in targets)}


class Life(RuleBasedStateMachine):
    """`labels` is the independent record of which skus the model should know."""

    def __init__(self):
        super().__init__()
        self.model = trained()
        self.labels = set(rf.Category.vocabulary(self.model, "/orders/sku"))
        self.frozen = set()

    def declared(self, address):
        """The addresses at and under `address`, which is added if the model lacks it."""
        if not self.model.select(lambda node: node.address == address):
            before = self.model.predict(ROWS)
            parent, name = address.rsplit("/", 1)
            self.model.extend(parent or "/", **{name: FIELDS[address]})
            assert self.model.predict(ROWS) == before
        return {node.address for node in self.model.select() if node.address.startswith(address)}

    def leaf(self, address):
        return max(self.declared(address))

    def uses_sku(self):
        return any(leaf.address == "/orders/sku" for leaf in self.model.schema.leaves)

    @rule(address=ADDRESSES, options=OPTIONS)
    def update(self, address, options):
        leaf = self.leaf(address)
        before = weights(self.model)
        after = weights(self.model.update(leaf, **options))
        assert changed(*(apart_from_paths(each, [leaf]) for each in (before, after))) <= {leaf}
        assert all(after[name].equal(before[name]) for name in before.keys() & after.keys())

    @rule(address=ADDRESSES, verb=st.sampled_from(["delete", "reset"]))
    def discard(self, address, verb):
        within = self.declared(address)
        before = apart_from_paths(state(self.model), within)
        assert changed(before, apart_from_paths(state(getattr(self.model, verb)(address)), within)) <= within
        self.frozen -= within
        if address == "/orders/sku":
            self.labels.clear()

    @rule(address=ADDRESSES, options=OPTIONS)
    def override(self, address, options):
        leaf = self.leaf(address)
        before, predictions = weights(self.model), self.model.predict(ROWS)
        with self.model.override(leaf, **options):
            self.model.predict(ROWS)
        assert changed(before, weights(self.model)) == set()
        assert self.model.predict(ROWS) == predictions

    @rule(address=ADDRESSES)
    def freeze(self, address):
        self.frozen |= self.declared(address)
        self.model.freeze(address)

    @rule(prefix=st.sampled_from("stuv"), validate=st.sampled_from([None, ROWS]))
    def train(self, prefix, validate):
        before = weights(self.model)
        after = weights(fit(self.model, shoppers(prefix=prefix), epochs=1, validate=validate))
        held = [name for name in before if name.split(".")[1] in self.frozen and not name.endswith("table.weight")]
        # A decoder or a direct path that appeared after the freezing is not frozen.
        later = ("decoder", "head", ".counts.")
        assert all(after[name].equal(before[name]) for name in held if not any(part in name for part in later))
        if self.uses_sku():
            self.labels |= {f"{prefix}{number}" for number in range(6)}

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            loaded = reloaded(self.model, Path(folder))
        assert changed(state(self.model), state(loaded)) == set()
        assert loaded.predict(ROWS) == self.model.predict(ROWS)
        self.model, self.frozen = loaded, set()

    @invariant()
    def labels_are_those_that_training_met(self):
        if self.uses_sku():
            assert set(rf.Category.vocabulary(self.model, "/orders/sku")) == self.labels

    @invariant()
    def the_model_is_the_one_that_its_schema_and_state_describe(self):
        twin = rf.Model(self.model.schema)
        twin.load_state_dict(self.model.state_dict())
        assert twin.predict(ROWS[:4]) == self.model.predict(ROWS[:4])


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=6, stateful_step_count=15)
