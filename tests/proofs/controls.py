"""Takes a relation out of some records. Every answer stays, and so do the values that the relation was between."""


def shuffle_within(items, key, random):
    """Deal one field's values out again among the items."""
    for item, value in zip(items, random.permutation([item[key] for item in items]).tolist(), strict=True):
        item[key] = value


def swap_between(records, key, random):
    """Give each record the `key` of another, with the same answer if records have one.

    Either part of a record then says as much about the answer as before, and only their relation is gone.
    """
    for answer in (False, True, None):
        alike = [record for record in records if record.get("y") is answer]
        values = [record[key] for record in alike]
        for record, other in zip(alike, random.permutation(len(alike)), strict=True):
            record[key] = values[other]
