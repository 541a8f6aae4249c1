"""One JSON object of the manifest. The file may be damaged, so each value is checked as it is read."""

from typing import Any

Keys = tuple[str | int, ...]


class DamagedError(Exception):
    """The manifest is not as it should be. The message says where."""


class Entry:
    """One JSON object. Each accessor checks the type of what it gives."""

    def __init__(self, content: Any, place: str = "manifest") -> None:
        if not isinstance(content, dict):
            raise DamagedError(f"{place} is not an object")
        self.content, self.place = content, place

    def __contains__(self, key: str) -> bool:
        return key in self.content

    def get(self, key: str, *kinds: type | None) -> Any:
        """The value under `key`. With None among the `kinds`, it may be null or absent."""
        value = self.content.get(key)
        if (None if value is None else type(value)) not in kinds:
            raise self.damaged(key)
        return value

    def damaged(self, key: str) -> DamagedError:
        return DamagedError(f"{self.place:.200} has {self.content.get(key)!r:.60} for {key!r}")

    def flag(self, key: str) -> bool:
        return bool(self.get(key, bool, None))

    def size(self, key: str, most: int = 2**62) -> int | None:
        size: int | None = self.get(key, int, None)
        if size is not None and not 0 < size <= most:
            raise self.damaged(key)
        return size

    def keys(self, key: str) -> Keys | None:
        keys = self.get(key, list, None)
        if any(type(each) not in (str, int) for each in keys or ()):
            raise self.damaged(key)
        return None if keys is None else tuple(keys)

    def entry(self, key: str) -> "Entry":
        return Entry(self.content.get(key), f"{self.place}.{key}")

    def entries(self, key: str) -> list["Entry"]:
        return [Entry(each, f"{self.place}.{key}[{at}]") for at, each in enumerate(self.get(key, list, None) or ())]
