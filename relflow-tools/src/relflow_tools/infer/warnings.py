"""What the user should check about columns that stay in the schema, such as labels that are spelled in two ways."""

from collections import defaultdict

import pyarrow as pa

from relflow_tools.infer.columns import Column
from relflow_tools.infer.fields import Planner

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


def remarks(planner: Planner, root: Column) -> dict[str, str]:
    """By address. Like a reason, a remark has no capital at its start and no full stop at its end."""
    found, suspects = defaultdict[str, list[str]](list), list[Column]()
    for column in (each for each in root.walk() if each.address in planner.reasons):
        if column.marker is not None and column not in planner.roles.ages:
            found[column.address].append(
                f"{column.marker} recurs far from its other values, and may mark a missing one. If so, make it null, "
                f"as --null {column.marker} does for a text file"
            )
        if column in planner.targets and (doubts := doubtful_labels(column)):
            found[column.address] += doubts
        # What lies in a suspect is missing where the suspect is.
        if any(map(column.holds, planner.targets)) or any(each.holds(column) for each in suspects):
            continue
        if suspicion := next(filter(None, (judge.suspicion(column) for judge in planner.judges)), None):
            suspects.append(column)
            found[column.address].append(f"{suspicion}. If it is not known before the answer is, --drop it")
    return {address: "; and ".join(each) for address, each in found.items()}
