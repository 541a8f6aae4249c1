"""What the words in a name suggest. They only add to what the values show, so meaningless names do no harm."""

import re

_IDENTIFIER = {"id", "key", "code", "no", "nr", "num", "number", "uuid", "guid", "ref", "fk", "pk", "sku", "upc"}
#: Of a time that is replaced whenever something happens again.
REWRITTEN = {"last", "latest", "recent", "final", "updated", "update", "modified", "edited", "edit", "changed"}
REWRITTEN |= {"next"}
#: Of a time that is set ahead.
PLANNED = {"due", "deadline", "limit", "estimated", "expected", "promised", "planned", "scheduled", "required", "eta"}
BIRTH = {"birth", "born", "dob", "birthdate", "birthday", "founded"}
#: Of a value that says how things stand now, in any table; and in one whose rows have a life after their time.
STATE = {"status", "final", "current", "latest", "lifetime", "ltv"}
OUTCOME = {"result", "outcome", "last", "active", "churned", "churn", "closed", "deleted", "cancelled", "canceled"}
OUTCOME |= {"returned", "refunded", "resolved", "defaulted", "paid", "balance"}
#: Of what only sounds like a state, as `marital_status` and `last_name` do.
PERSONAL = {"marital", "name"}
#: Of a number that may sum up other rows.
TOTAL = {"total", "count", "num", "n", "sum", "avg", "average", "mean", "career"}
#: Of a number that may be a mean of other rows.
RATING = {"avg", "average", "mean", "rating", "stars", "score", "rate", "max"}
#: Of a label that says what sort of thing a row is, which stays the same.
SORT = {"type", "kind", "category", "class"}
#: Of a number that says when.
TIME = {"time", "timestamp", "ts", "date", "day", "week", "period", "step", "at", "created", "epoch"}


def words(name: str) -> list[str]:
    """`OwnerUserID` and `owner_user_id` both give owner, user and id."""
    return [each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def has(name: str, wanted: set[str]) -> bool:
    return not wanted.isdisjoint(words(name))


def identifies(name: str) -> bool:
    parts = words(name)
    joined = len(parts) == 1 and len(name) > 5 and name.lower().endswith("id")
    return bool(parts) and (parts[-1] in _IDENTIFIER or parts[0] in ("id", "code", "fk") or joined)


def says_nothing(name: str) -> bool:
    """As `c3` or `col_12` do."""
    return bool(re.fullmatch(r"(?i)([a-z]|col|column|field|var|attr)?_?\d[a-z\d_]{0,4}", name))


def subject(name: str) -> list[str]:
    """The words that say what an identifier is of. A bare `id` has none."""
    parts = [each for each in words(name) if each not in _IDENTIFIER or each == "sku"]
    return [parts[0].removesuffix("id")] if identifies(name) and parts == words(name) else parts


def refers_to(column: str, table: str, key: str) -> bool:
    """Whether the names say that `column` holds values of `table`'s `key`, as `OwnerUserId` does of `Users.Id`."""
    own, theirs = subject(column), subject(key)
    endings = {"".join(own[start:]) for start in range(len(own))}
    if theirs and identifies(key) and "".join(theirs) in endings:
        return identifies(column) or own == theirs
    named = words(table.rpartition(".")[2])
    nouns = {_singular("".join(named[start:])) for start in range(len(named))}
    is_own_key = not theirs or _singular("".join(theirs)) in nouns
    # A plural, as in `UpVotes`, counts things and names none.
    is_plural = not identifies(column) and re.search("[^su]s$", column.lower())
    return is_own_key and not is_plural and not nouns.isdisjoint(map(_singular, endings))


def _singular(noun: str) -> str:
    """A stem that the singular and the plural share."""
    return re.sub(r"(ies|ie|y|(?<=s)es|es|e|(?<!s)s)$", "", noun) or noun
