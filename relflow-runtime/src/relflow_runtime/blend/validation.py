"""How the blends validated, as plain values. A header has it too, so this needs no torch."""

from typing import Any


def checked_members(stored: Any) -> dict[str, Any]:
    """A copy of `Model.members` as a file has it. Any other shape raises one of Python's errors."""

    def numbers(named: dict[str, Any]) -> dict[str, float]:
        return {name: value if isinstance(value, int) else float(value) for name, value in named.items()}

    return {
        address: {
            **{key: numbers(own[key]) for key in ("weights", "blend", "network")},
            "refitted": bool(own["refitted"]),
        }
        for address, own in stored.items()
    }
