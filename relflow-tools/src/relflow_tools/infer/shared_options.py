"""Gives the chosen fields the options that tie them to one another: a shared vocabulary, and the kind of a number."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace

import relflow as rf
from relflow_tools.infer import related_fields
from relflow_tools.infer.columns import Column
from relflow_tools.infer.fields import Planner
from relflow_tools.infer.schema_file import Choice

#: To pick from a record's own labels, when and how often it had them say more than which they are. With this share of
#: them hidden, the validation NDCG of retail's baskets was a little higher, and fell more slowly after its peak.
_FORGOTTEN = 0.6


def recurring(planner: Planner) -> list[related_fields.Pair]:
    """Each column that was left out as an identifier, with each that it could be matched with or pointed at from."""
    labelled = _labelled(planner.leaves | planner.identifiers)
    pairs = related_fields.comparable(labelled, planner.targets)
    return [
        pair for pair in pairs if planner.identifiers.keys() & pair and related_fields.recurs(*pair, planner.targets)
    ]


def tied(
    planner: Planner, root: Column, fields: dict[str, Choice], matched: list[related_fields.Pair]
) -> dict[str, Choice]:
    """The planner's `fields` with those options. Its reasons are brought up to date."""
    labelled = _labelled(planner.leaves)
    shared = related_fields.shared_vocabularies(labelled, planner.targets, matched)
    numbers = [
        column
        for column, choice in planner.leaves.items()
        if column not in planner.targets and _option_for(choice, rf.Role.kind_field)
    ]
    kinds = related_fields.kinds(numbers, [column for column in labelled if column not in planner.targets])
    more = {column: ("vocabulary", *why) for column, why in shared.items()}
    for column, why in kinds.items():
        more[column] = (str(_option_for(planner.leaves[column], rf.Role.kind_field)), *why)

    recommended = {name for column, (name, _) in shared.items() if column in planner.targets and column.listed}

    def extended(parent: Column, own: Mapping[str, Choice]) -> dict[str, Choice]:
        children, result = {each.address.names[-1]: each for each in parent.children}, {}
        for name, choice in own.items():
            column = children[name]
            result[name] = replace(choice, fields=extended(column, choice.fields)) if choice.fields else choice
            if column in more:
                option, value, why = more[column]
                options = {**choice.options, option: value}
                dropout = _option_for(choice, rf.Role.label_dropout)
                if option == "vocabulary" and value in recommended and dropout is not None and dropout in options:
                    options[dropout] = _FORGOTTEN
                result[name] = Choice(options, f"{choice.reason}; {why}")
                planner.reasons[column.address] = result[name].reason
        return result

    return extended(root, fields)


def _option_for(choice: Choice, role: rf.Role) -> str | None:
    name: str | None = rf.datatype(choice.options["type"]).option_for(role)
    return name


def _labelled(choices: Mapping[Column, Choice]) -> list[Column]:
    return [
        column for column, choice in choices.items() if _learns_labels(json.dumps({**choice.options, "mask": False}))
    ]


@functools.cache
def _learns_labels(written: str) -> bool:
    """Whether a field of these options can name a vocabulary, which only building one tells."""
    options = json.loads(written)
    try:
        rf.Model(d_model=4, value=rf.datatype(options["type"])(**options | {"vocabulary": "labels"}))
    except rf.RelflowError:
        return False
    return True
