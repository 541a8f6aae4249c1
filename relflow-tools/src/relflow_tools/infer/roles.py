"""What the roles in `nest`'s records settle about their columns."""

from dataclasses import dataclass
from typing import Self

import relflow as rf
from relflow_data.roles import Roles
from relflow_tools.infer.columns import Column


@dataclass(frozen=True)
class Declared:
    """`barred` has the columns that are no inputs, each with the reason."""

    barred: dict[Column, str]
    ages: set[Column]

    @classmethod
    def of(cls, roles: Roles, root: Column) -> Self:
        """A role whose column is gone, as after a preprocess step, is passed over."""
        reasons = (
            dict.fromkeys(roles.keys, "a key: it names what the record is about")
            | {roles.cutoff: "the cutoff: training never meets a later one"}
            | dict.fromkeys(roles.targets, "another target: it is not known at the cutoff")
        )
        names = {column: "/".join(column.address.names) for column in root.walk()}
        barred = {column: reasons[name] for column, name in names.items() if name in reasons}
        return cls(barred, {column for column, name in names.items() if name in roles.ages})

    def objection(self, column: Column, kept: list[Column]) -> str | None:
        """Why `column` is no input. To keep the list around a barred column does not lift the bar."""
        for barred, reason in self.barred.items():
            if barred.holds(column) and not any(barred.holds(each) and each.holds(column) for each in kept):
                return reason
        return None


def only_target(roles: Roles) -> str:
    if not roles.targets:
        raise rf.SchemaError("No target is named. Say which column to predict with --target.")
    if len(roles.targets) > 1:
        raise rf.SchemaError(
            f"The records have {len(roles.targets)} targets: {', '.join(roles.targets)}. "
            "Say which to predict with --target, once for each."
        )
    return roles.targets[0]
