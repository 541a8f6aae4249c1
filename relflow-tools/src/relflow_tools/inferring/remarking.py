"""What the user should check about columns that stay in the schema."""

from collections import defaultdict

from relflow_tools.inferring.columns import Column
from relflow_tools.inferring.planning import Planner
from relflow_tools.inferring.spelling import doubtful_labels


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
