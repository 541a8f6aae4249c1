"""Asks every installed datatype whether a column suits it."""

import json
import logging
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_tools.infer.columns import Column

_log = logging.getLogger("relflow")


@dataclass(frozen=True)
class Bid:
    datatype: str
    score: float
    reason: str
    options: dict[str, Any]


class Bidders:
    """A datatype that fails is reported once, and the others go on."""

    def __init__(self) -> None:
        self._extensions: list[rf.Extension] = []
        self._reported: set[str] = set()
        if not (installed := rf.datatypes()):
            raise rf.PluginError("No datatype is installed. Install relflow-tools[fit] for the built-in ones.")
        for name in installed:
            try:
                extension = rf.datatype(name).extension
                if "suggest" in extension.components:
                    extension.check_requirements("")
                    self._extensions.append(extension)
            except rf.PluginError as error:
                _log.warning(f"The datatype {name!r} takes no part. {error}")

    def best(self, column: Column, *, target: bool, as_text: bool = False) -> Bid | None:
        """The highest bid. Of equal ones, that of the first name in the alphabet.

        With `as_text`, the datatypes that take both the column and text are shown its values as text.
        """
        bids = []
        for extension in self._extensions if len(column.present) else ():
            try:
                bids.append(_ask(extension, column, target, as_text))
            except Exception as error:
                if extension.name not in self._reported:
                    self._reported.add(extension.name)
                    _log.warning(
                        f"{column.address}: the datatype {extension.name!r} is passed over, since its suggest "
                        f"failed ({type(error).__name__}: {error}). Upgrade it, or tell its author."
                    )
        return max(filter(None, bids), key=lambda bid: bid.score, default=None)


def _ask(extension: rf.Extension, column: Column, target: bool, as_text: bool) -> Bid | None:
    try:
        extension.check(column.address, reconstructed=target, embedded=False)
    except rf.PluginError:
        return None
    if not extension.accepts(column.values.type) or (as_text and not extension.accepts(pa.string())):
        return None
    values = extension.prepare(column.present.cast(pa.string()) if as_text else column.present, column.address)
    suggestion = extension.components["suggest"](values, name=column.title, target=target)
    if suggestion is None:
        return None
    options = json.loads(json.dumps(dict(suggestion.options)))
    extension.components["Request"](**options)
    return Bid(extension.name, suggestion.score, suggestion.reason, options)
