"""The target that a flag names."""

import relflow as rf


def target_named(schema: rf.Schema, given: str | None, flag: str) -> rf.RequestBase:
    """`given` is a name or an address. A model's only target needs neither."""
    named = [leaf for leaf in schema.targets if given in (None, leaf.address, leaf.address[1:], leaf.name)]
    if len(named) != 1:
        problem = "The model has several targets" if given is None else f"{given!r} does not name one target"
        raise rf.SchemaError(f"{problem}. Choose with {flag}: {', '.join(leaf.address for leaf in schema.targets)}.")
    return named[0]
