"""A bounded channel whose sender never waits."""

import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """Holds the newest `capacity` items: one more pushes the oldest out."""

    def __init__(self, capacity: int) -> None:
        self._items: deque[T] = deque(maxlen=capacity)
        self._last: T | None = None
        self._changed = threading.Condition()

    def put(self, item: T) -> None:
        with self._changed:
            self._items.append(item)
            self._changed.notify()

    def close(self, last: T) -> None:
        """End with an item that takes no place and is never dropped."""
        with self._changed:
            self._last = last
            self._changed.notify()

    def take(self) -> tuple[list[T], T | None]:
        """Wait for something, then give all that is held, and the last item if the channel is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._last is not None)
            items = list(self._items)
            self._items.clear()
            return items, self._last
