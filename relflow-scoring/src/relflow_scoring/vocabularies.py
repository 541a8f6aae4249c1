"""Labels and their slots."""

import base64
import datetime
import itertools
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from relflow_scoring.columns import Indices, kind_named
from relflow_scoring.manifest_entry import Entry

#: For each kind of label, its type in JSON, and what turns that into the label.
_STORED: dict[str, tuple[type, Callable[[Any], Any] | None]] = {
    "str": (str, None),
    "int": (int, None),
    "bool": (bool, None),
    "date": (str, datetime.date.fromisoformat),
    "Decimal": (str, Decimal),
    "bytes": (str, base64.urlsafe_b64decode),
}
_UNKNOWN = itertools.repeat(-1)


class Vocabulary:
    def __init__(self, entry: Entry) -> None:
        self.type: str = entry.get("type", str)
        self.kind, self.shared = kind_named(self.type), bool(entry.get("shared", bool, str, None))
        self.labels: list[Any] = entry.get("labels", list)
        if self.labels:
            stored, parse = _STORED.get(self.kind, (None, None))
            if set(map(type, self.labels)) != {stored}:
                raise entry.damaged("labels")
            self.labels = list(map(parse, self.labels)) if parse else self.labels
        self._slots = dict(zip(self.labels, itertools.count()))

    def __contains__(self, label: object) -> bool:
        return label in self._slots

    def find(self, labels: Sequence[Any]) -> Indices:
        """Each label's slot, or -1."""
        return np.fromiter(map(self._slots.get, labels, _UNKNOWN), np.int64, len(labels))


def vocabulary_of(entry: Entry, vocabularies: list[Vocabulary]) -> Vocabulary:
    place: int = entry.get("vocabulary", int)
    if not 0 <= place < len(vocabularies):
        raise entry.damaged("vocabulary")
    return vocabularies[place]
