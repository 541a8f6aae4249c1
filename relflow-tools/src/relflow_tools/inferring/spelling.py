"""Labels of a target that may not be the separate answers that a model takes them for."""

from collections import defaultdict

import pyarrow as pa

from relflow_tools.inferring.columns import Column

_MISSING = {"", "-", "--", "?", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "missing", "unknown"}
_SHOWN = 3


def doubtful_labels(target: Column) -> list[str]:
    """Remarks. The labels stay as they are, since only the user knows what they mean."""
    if not pa.types.is_string(target.values.type) and not pa.types.is_large_string(target.values.type):
        return []
    spellings = defaultdict[str, list[str]](list)
    for label in sorted(target.present.unique().to_pylist()):
        spellings[label.strip().casefold()].append(label)
    found = []
    if alike := [each for each in spellings.values() if len(each) > 1][:_SHOWN]:
        shown = ", ".join(" and ".join(f"{label!r:.40}" for label in each[:_SHOWN]) for each in alike)
        found.append(
            f"its labels {shown} differ only in case or in spaces around them, and count as different answers. "
            "If they mean the same, spell them alike"
        )
    if missing := [label for key, each in spellings.items() if key in _MISSING for label in each]:
        found.append(
            f"its label {missing[0]!r} looks like a missing value, and counts as an answer. If it is none, make it "
            f"null, as --null {missing[0]!r} does for a text file"
        )
    return found
