"""Records that reach every field of an exported model, with nulls, empty and overlong lists, and unknown labels."""

import base64
import datetime
import decimal
import random
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_tools.models.exported import Exported

Keys = tuple[str, ...]

_RECORDS = 128
_NULL_SHARE, _UNKNOWN_SHARE, _LONG_LIST_SHARE = 0.1, 0.1, 0.05
#: No list is longer, and a record's lists stop growing at this many items in all.
_LONGEST_LIST, _MOST_ITEMS = 300, 1000


def made_up_records(model: Exported, training: Mapping[str, rf.Summary]) -> pa.Table:
    """The same ones every time. Numbers are drawn from the saved model's `training` summary."""
    columns, maker = model.input_schema(), _Maker(model, training)
    records = [maker.record(pa.struct(columns), number) for number in range(_RECORDS)]
    return pa.Table.from_pylist(records, columns) if columns.names else pa.table({"row": pa.nulls(_RECORDS)})


class _Maker:
    def __init__(self, model: Exported, training: Mapping[str, rf.Summary]) -> None:
        self._random, self._vocabularies = random.Random(0), model.scorer.manifest["vocabularies"]
        self._branches = {each.keys: each for each in reversed(list(model.schema.root.walk())) if each.length}
        self._readings, self._seen = dict[Keys, dict[str, Any]](), dict[Keys, tuple[float, ...]]()
        #: Places whose value is null only if what holds it is.
        self._parts, self._keys = set[Keys](), defaultdict[Keys, set[str]](set)
        for leaf in model.schema.leaves:
            for reading in leaf.inputs:
                keys = (*leaf.keys, *map(str, reading.get("member") or ()))
                if keys not in self._readings or reading.get("closed"):
                    self._readings[keys] = reading
                self._parts |= {keys} - {leaf.keys}
                for depth, key in enumerate(keys):
                    self._keys[keys[:depth]].add(key)
            if (summary := training.get(leaf.address)) and summary.kind == "numbers":
                self._seen[leaf.keys] = summary.percentiles
        self._nulls, self._usual, self._room = 0.0, (0, 0), 0

    def record(self, kind: pa.StructType, number: int) -> Any:
        """The first has every value, the second has only empty lists, and the third only nulls."""
        self._nulls, self._usual = {0: (0.0, (2, 2)), 1: (0.0, (0, 0)), 2: (1.0, (0, 0))}.get(
            number, (_NULL_SHARE, (0, 4))
        )
        self._room = _MOST_ITEMS
        return {each.name: self._value(each.type, (each.name,)) for each in kind}

    def _value(self, kind: pa.DataType, keys: Keys, nullable: bool = True) -> Any:
        if pa.types.is_null(kind) or (nullable and keys not in self._parts and self._random.random() < self._nulls):
            return None
        if pa.types.is_struct(kind):
            return {each.name: self._value(each.type, (*keys, each.name)) for each in kind}
        if pa.types.is_map(kind):
            return self._entries(kind, keys)
        if pa.types.is_dictionary(kind):
            return self._value(kind.value_type, keys, nullable=False)
        if hasattr(kind, "value_type"):
            width = getattr(kind, "list_size", None) or self._readings.get(keys, {}).get("width")
            return [self._value(kind.value_type, keys, not width) for _ in range(width or self._size(keys))]
        with suppress(pa.ArrowException, ValueError, ArithmeticError, TypeError):
            return pa.scalar(self._single(kind, keys), kind).as_py()
        return None

    def _entries(self, kind: pa.MapType, keys: Keys) -> list[tuple[Any, Any]]:
        if keys in self._branches:
            names = dict.fromkeys(self._value(kind.key_type, (*keys, "key"), False) for _ in range(self._size(keys)))
            return [(name, self._value(kind.item_type, (*keys, "value"))) for name in names if name is not None]
        looked_up = sorted(self._keys[keys])
        return [(_cast(name, kind.key_type), self._value(kind.item_type, (*keys, name))) for name in looked_up]

    def _size(self, keys: Keys) -> int:
        size, branch = self._random.randint(*self._usual), self._branches.get(keys)
        if branch and branch.length:
            if self._nulls and self._random.random() < _LONG_LIST_SHARE:
                size = min(branch.length + 2, _LONGEST_LIST)
            size = min(size, branch.length) if branch.entry.get("overflow") == "error" else size
        size = min(size, max(self._room, 1))
        self._room -= size
        return size

    def _single(self, kind: pa.DataType, keys: Keys) -> Any:
        reading, draw = self._readings.get(keys, {}), self._random
        if reading.get("vocabulary") is not None:
            labels = self._vocabularies[reading["vocabulary"]]["labels"]
            if labels and (reading.get("closed") or draw.random() >= _UNKNOWN_SHARE):
                # The first few come up often, so that the labels of a record also meet each other.
                return _cast(draw.choice(labels[: draw.choice((4, len(labels)))]), kind)
        moment = datetime.datetime(2020, 1, 1) + datetime.timedelta(seconds=draw.randrange(10**8))
        if pa.types.is_boolean(kind) or reading.get("kind") == "booleans":
            return _cast(draw.random() < 0.5, kind)
        if pa.types.is_timestamp(kind):
            return moment
        if pa.types.is_date(kind) or pa.types.is_time(kind):
            return moment.date() if pa.types.is_date(kind) else moment.time()
        if pa.types.is_duration(kind):
            return datetime.timedelta(seconds=round(self._number(reading, keys, 86_400)))
        if pa.types.is_floating(kind) and reading.get("kind", "numbers") == "numbers":
            return self._number(reading, keys, 2)
        if pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_floating(kind):
            whole = round(self._number(reading, keys, 100))
            return decimal.Decimal(whole) if pa.types.is_decimal(kind) else whole
        if reading.get("kind") == "times":
            return moment.isoformat() + ("Z" if reading.get("zoned") else "")
        text = f"néw {draw.choice('abcdefgh') * draw.randint(1, 3)}"
        return text.encode() if _is_bytes(kind) else text

    def _number(self, reading: dict[str, Any], keys: Keys, span: float) -> float:
        seen = self._seen.get(keys) if reading.get("kind") == "numbers" else None
        number = self._random.choice(seen) if seen else self._random.uniform(0, span)
        low, high = reading.get("low"), reading.get("high")
        return min(max(number, number if low is None else low), number if high is None else high)


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def _cast(spelled: Any, kind: pa.DataType) -> Any:
    """A value as the manifest spells it, in a column's type."""
    return base64.urlsafe_b64decode(spelled) if _is_bytes(kind) else pa.scalar(spelled).cast(kind).as_py()
