"""Keeps the lists and fields that earn their place, within a budget of items for each record."""

from collections.abc import Iterator

from relflow_tools.draft.fields import Field, age
from relflow_tools.draft.lists import LAST, Listing, by_period
from relflow_tools.draft.spec_file import Plan

#: The least effect for which a list is kept: of the record's own rows, of others', and inside another list.
_OWN_LIST, _OTHER_LIST, _INNER_LIST = 0.02, 0.06, 0.1
_MOST_LISTS = 8
#: A level keeps its first few fields whatever their effect, and further ones that have some, up to the most.
_FEW_IN_RECORD, _MOST_IN_RECORD, _FEW_IN_ITEM, _MOST_IN_ITEM, _LEAST_EFFECT = 16, 40, 4, 12, 0.01
#: The items in an average record. A fit's time follows their number.
_ITEM_BUDGET = 200
#: The budget leaves an item, such as an invoice, at least so many of its lines.
_FEWEST_LINES = 8
#: A list counts as cut if this share of the records fill it.
_OFTEN_CUT = 0.02


def choose(plan: Plan, measured: bool) -> dict[str, str]:
    """Changes the plan, and gives a reason for each table that it no longer lists."""
    question, tried = plan.question, [each.table for each in plan.lists]
    _keep_fields(plan.fields, _FEW_IN_RECORD, _MOST_IN_RECORD)
    asked = next((each for each in plan.lists if each.table is question.events), None)
    best = sorted(plan.lists, key=lambda each: (each is not asked, -each.effect))
    earned = [
        each
        for each in best
        if each is best[0] or each.effect >= (_OWN_LIST if each.is_own else _OTHER_LIST) * measured
    ]
    plan.lists = [each for each in plan.lists if each in earned[:_MOST_LISTS]]
    for listing in plan.lists:
        wanted = listing is asked and question.target_is_list
        listing.lists = [each for each in listing.lists if each.effect >= _INNER_LIST or wanted]
        for each in listing.walk():
            _keep_fields(each.fields, _MOST_IN_ITEM if wanted or not measured else _FEW_IN_ITEM, _MOST_IN_ITEM)
            if each.table and not any(not one.doubt for one in each.fields):
                each.fields.insert(0, age(question.span) if each.table.time or each.time else Field("one", "1"))
    plan.lists += [*_for_long_histories(plan, earned[:2])]
    while sum(each.items for listing in plan.lists for each in listing.walk()) > _ITEM_BUDGET:
        longest = max(plan.lists, key=lambda each: sum(one.items for one in each.walk()) / (each.effect + 0.1))
        if (longest.last or 0) <= 4:
            break
        _shorten(longest)
    kept = [each.table for each in plan.lists]
    return {
        each.name: "in a trial on a sample, its rows added too little" for each in tried if each and each not in kept
    }


def _shorten(listing: Listing) -> None:
    """Halves a list. Of one that is short already, it halves the lines of each item, so that some history stays."""
    lines = [each for each in listing.lists if each.table is None and (each.last or 0) > _FEWEST_LINES]
    halved, parents = (lines[0], listing.items) if lines and (listing.last or 0) <= LAST / 2 else (listing, 1.0)
    halved.last = (halved.last or 0) // 2
    share = min(0.8, parents * halved.last / max(halved.items, 1))
    for each in halved.walk():
        each.items *= share


def _keep_fields(fields: list[Field], few: int, most: int) -> None:
    """An age always stays, as does what the target needs. What is doubted stays as a comment."""
    best = sorted(
        (each for each in fields if each.reads and not (each.doubt or each.needed)), key=lambda each: -each.merit
    )
    dropped = [each for at, each in enumerate(best) if at >= most or (at >= few and each.merit < _LEAST_EFFECT)]
    fields[:] = [each for each in fields if each not in dropped]


def _for_long_histories(plan: Plan, best: list[Listing]) -> Iterator[Listing]:
    for listing in best:
        if listing.is_own and listing.cut >= _OFTEN_CUT and (totals := by_period(listing, plan.question.span)):
            listing.last, listing.items = 2 * LAST, listing.items + listing.cut * LAST
            yield totals
