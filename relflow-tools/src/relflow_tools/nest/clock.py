"""Times are dates and timestamps, or else plain numbers. A number is handled as that many seconds after 1970."""

from datetime import datetime

import relflow as rf
from relflow_tools.nest.spec import instant

#: The range of plain times, which lies between the timestamps that stand for always and never.
MIN_NUMBER, MAX_NUMBER = -(10**10), 3 * 10**12
ALWAYS = "TIMESTAMP '0001-01-01'"
NEVER = "TIMESTAMP '200000-01-01'"
TICK = "INTERVAL 1 MICROSECOND"
_UNITS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}
CONVERT = (
    "convert it under derive:, as with to_timestamp(t) for Unix seconds, "
    "or DATE '1899-12-30' + floor(t)::INT for a spreadsheet's serial numbers or other counts of days"
)


def _microseconds(number: object) -> str:
    return f"(({number})::DECIMAL(38, 6) * 1000000)::BIGINT"


def from_number(sql: str) -> str:
    return f"(TIMESTAMP '1970-01-01' + to_microseconds({_microseconds(sql)}))"


class Clock:
    """The kind of time that a spec's tables have, which the first time column decides."""

    def __init__(self) -> None:
        self.plain = False
        self._first: str | None = None

    def meet(self, name: str, plain: bool, place: str) -> None:
        if self._first is None:
            self._first, self.plain = name, plain
        if plain != self.plain:
            number, date = (name, self._first) if plain else (self._first, name)
            raise rf.DataError(f"{place}: the time {number} is a plain number, but {date} is not. So {CONVERT}.")

    @property
    def units(self) -> dict[str, int]:
        """What a length of time may be counted in, and the seconds in one of each."""
        return {"time": 1} if self.plain else _UNITS

    @property
    def ages(self) -> dict[str, int]:
        """The names of an item's age, and the seconds in one of each."""
        return {f"{unit}_ago": seconds for unit, seconds in self.units.items()}

    def between(self, start: str, stop: str, unit: str) -> str:
        """SQL for the time from one moment to another, in one of `units`."""
        return f"((epoch_us({stop}) - epoch_us({start})) / {self.units[unit]}e6)"

    def moment(self, given: datetime | float, place: str) -> str:
        if self.plain:
            return from_number(self._number(given, place))
        try:
            return f"TIMESTAMP '{instant(given)}'"
        except ValueError as error:
            raise rf.SchemaError(f"{place}: {error}.") from None

    def span(self, given: str | float, place: str) -> str:
        if self.plain:
            return f"to_microseconds({_microseconds(self._number(given, place))})"
        if not isinstance(given, str):
            raise rf.SchemaError(f"{place}: {given} is not a length of time. Write it as {given} days or 1 month.")
        return f"INTERVAL '{given}'"

    def shown(self, sql: str) -> str:
        """SQL for a time as the user wrote it."""
        return f"(epoch_us({sql}) / 1e6)" if self.plain else sql

    def text(self, sql: str) -> str:
        if self.plain:
            return rf"regexp_replace({self.shown(sql)}::VARCHAR, '\.0$', '')"
        return f"date_trunc('second', {sql})::VARCHAR"

    def _number(self, given: object, place: str) -> str:
        if not isinstance(given, int | float):
            raise rf.SchemaError(
                f"{place}: {given} is not a plain number, as the time {self._first} is. Write a number, or {CONVERT}."
            )
        if not MIN_NUMBER <= given <= MAX_NUMBER:
            raise rf.SchemaError(
                f"{place}: {given} is out of range. Give a number from {MIN_NUMBER:.0e} to {MAX_NUMBER:.0e}."
            )
        return repr(given)
