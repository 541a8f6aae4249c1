"""The program that `isolation` starts. It reads a model's roles, and then answers requests until its input ends."""

import contextlib
import faulthandler
import json
import os
import pickle
import sys
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data.duckdb_connection import reason, sealed
from relflow_tools.live import limits
from relflow_tools.live.isolation import EXHAUSTED, LIMIT_ADVICE, RECORDS, REFUSAL, receive, send
from relflow_tools.live.plan import Plan, UnusualRows
from relflow_tools.live.recipe import Recipe
from relflow_tools.live.rows import Columns
from relflow_tools.live.values import Reader
from relflow_tools.nest.clock import Clock
from relflow_tools.nest.workspace import blaming


class Worker:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._needed: dict[tuple[str, str], bool] = {}

    @cached_property
    def plan(self) -> Plan:
        return Plan(sealed(limits.MEMORY), self.recipe, self.recipe.schemas)

    @cached_property
    def general_plan(self) -> Plan:
        return Plan(sealed(limits.MEMORY), self.recipe, self.recipe.schemas, general=True)

    def reply(self, message: bytes) -> bytes:
        try:
            with blaming("The model's spec"):
                request = _request(message)
                records = self.records(*request) if request else self._prepared()
            if records.nbytes > limits.BYTES:
                raise rf.DataError(f"The record has more than {limits.BYTES:,} bytes. {LIMIT_ADVICE}")
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, records.schema) as writer:
                writer.write_table(records)
            return RECORDS + bytes(sink.getvalue())
        except (rf.RelflowError, MemoryError) as error:
            if any(isinstance(each, MemoryError | duckdb.OutOfMemoryException) for each in (error, error.__cause__)):
                return EXHAUSTED
            kind = "schema" if isinstance(error, rf.SchemaError) else "data"
            return REFUSAL + json.dumps([kind, str(error)[:2000]]).encode()

    def _prepared(self) -> pa.Table:
        """The answer to an empty request, which only asks for the plan."""
        _ = self.plan
        return pa.table({})

    def records(self, tables: Mapping[str, Columns], at: datetime | float | None) -> pa.Table:
        plan, read = self.plan, {}
        try:
            moment = "NULL" if at is None else Clock.moment(plan.clock, at, "at")
        except rf.SchemaError as error:
            raise rf.DataError(str(error)) from None
        for name, given in tables.items():
            each = self.recipe.inputs[name]
            absent = [column for column in each.schema.names if given.count and column not in given.values]
            if lacking := [column for column in absent if self._needs(name, column)]:
                raise rf.DataError(
                    f"tables.{name}: the rows lack {', '.join(lacking)}, which the model's spec reads. "
                    "Give every such column, with null where a value is not known."
                )
            reader = Reader(plan.connection, f"tables.{name}", each.dialect, plan.keys[name], plan.times[name])
            read[name] = reader.table(given, each.schema)
        try:
            return plan.records(read, moment)
        except UnusualRows:
            return self.general_plan.records(read, moment)

    def _needs(self, table: str, column: str) -> bool:
        """Whether the records would be different without it. The spec may mention its name for another reason."""
        if (table, column) not in self._needed:
            used = bool(self.recipe.spec.mentioned([column])) and not self._spare(table, column)
            used = used or (table in self.plan.twins and column in self.plan.twins[table].key)
            self._needed[table, column] = used or self.recipe.takes_whole_rows(table)
        return self._needed[table, column]

    def _spare(self, table: str, column: str) -> bool:
        schemas = self.recipe.schemas
        schemas[table] = pa.schema([each for each in schemas[table] if each.name != column])
        with sealed(limits.MEMORY) as connection, contextlib.suppress(rf.RelflowError), blaming(table):
            # Without a column called days_ago, that name would still mean something.
            return Plan(connection, self.recipe, schemas).ages == self.plan.ages
        return False


def _request(message: bytes) -> Any:
    """It comes from the process that started this one."""
    try:
        return pickle.loads(message)
    except (ImportError, AttributeError) as error:
        raise rf.DataError(f"tables: a value cannot be read ({reason(error)}). Give plain values.") from None


def _limit_memory() -> None:
    """Other systems do not enforce this, and leave only DuckDB's own limit."""
    if sys.platform == "linux":
        import resource

        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + limits.MEMORY
        size = min(each for each in (size, *resource.getrlimit(resource.RLIMIT_AS)) if each != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        # A dump would hold the request's rows.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    # pyarrow loads pandas at its first array, if it is installed. That is not the spec's time or memory.
    pa.array([])
    _limit_memory()
    with contextlib.suppress(EOFError, BrokenPipeError):
        worker = Worker(Recipe.of(json.loads(receive(requests))))
        while True:
            seconds, message = float(receive(requests)), receive(requests)
            # Its thread needs no lock of Python's, so it ends the process whatever that is doing.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            reply = worker.reply(message)
            faulthandler.cancel_dump_traceback_later()
            send(replies, reply)


if __name__ == "__main__":
    main()
