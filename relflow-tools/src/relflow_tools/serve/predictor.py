"""From bodies to answers: each request is read alone, and like requests go through the model together."""

import logging
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pydantic_core import to_json

import relflow as rf
from relflow_data.steps import Steps
from relflow_data.writer import jsonable
from relflow_tools.models.exported import Exported, as_model
from relflow_tools.serve import ipc, records
from relflow_tools.serve.forms import Keys, example, has_map, plain
from relflow_tools.serve.limits import Limits, RequestError

if TYPE_CHECKING:
    from relflow_scoring import Scorer
    from relflow_tools.nest.workspace import Note

JSON = "application/json"
#: A JSON body of this size is read in less time than it takes to hand it to a thread.
SMALL_BODY_BYTES = 2**16

logger = logging.getLogger("relflow.serve")


@dataclass(frozen=True)
class Job:
    """One request's rows, as checked records or as a table, and the media type of its answer."""

    rows: records.Rows
    accept: str
    #: The size of the body, or of what it expands to.
    size: int = 0
    #: Columns that the answer repeats.
    keys: tuple[str, ...] = ()
    #: What was left out of the rows that the records were built from.
    notes: tuple["Note", ...] = ()


class Predictor:
    def __init__(self, given: "rf.Model | Scorer", preprocess: Steps, postprocess: Steps, limits: Limits) -> None:
        self.model = model = as_model(given)
        self.limits = limits
        #: It is shown all rows that the model has answered, and their size.
        self.served: Callable[[records.Rows, int], None] = lambda rows, size: None
        self.before, self.after = _listed(preprocess), _listed(postprocess)
        # This checks the steps, and runs nothing.
        model.predict_batches([], preprocess=self.before, postprocess=self.after)
        columns = model.input_schema()
        self.fields = frozenset(columns.names)
        self.exact = records.Reader(columns)
        declared = {name for step in (*self.before, *self.after) for name in getattr(step, "columns", None) or ()}
        self.declared = sorted(declared - self.fields)
        # A step sees a whole table, so it could carry one request's rows into another's answer.
        self.alone = bool(self.before or self.after)
        numeric = model.schema.numeric_keys() if isinstance(model, Exported) else _numeric(model.schema.root, ())
        whole = [keys for keys in numeric if plain(self.exact.type, [keys]) != self.exact.type]
        self.reader = records.Reader(columns, whole if self.before else self._fractional(columns, whole))
        #: An exported model takes checked records as they are, with no Arrow on the way in or out. Only Arrow
        #: tells a map from a struct.
        self.direct = model if isinstance(model, Exported) and not (self.alone or has_map(self.reader.type)) else None

    def read(self, body: bytes, media_type: str, accept: str) -> Job:
        if media_type != JSON:
            table, size = ipc.read(body, self.limits)
            return Job(table, accept, size)
        given = records.parse(body, self.fields, self.limits)
        self.limits.check_bytes(size := self.reader.size(body, given))
        return Job(self._for_steps(given) if self.alone else self.reader.checked(given), accept, size)

    def predict(self, table: pa.Table, keys: Sequence[str] = (), size: int = 0) -> pa.Table:
        output = self.model.predict(table, retain=keys, preprocess=self.before, postprocess=self.after, warn=False)
        self.served(table, size)
        return output

    def summarize(self, served: list[records.Rows]) -> dict[str, rf.Summary]:
        tables = [each for each in served if not isinstance(each, list)]
        if listed := [record for each in served if isinstance(each, list) for record in each]:
            tables.append(self.reader.table(listed))
        return self.model.summarize(pa.concat_tables(tables, promote_options="permissive"), preprocess=self.before)

    def quick(self, jobs: Sequence[Job]) -> bool:
        """Whether they are answered so soon that a trip to the model's thread would be much of the time."""
        listed = all(isinstance(job.rows, list) for job in jobs)
        return self.direct is not None and listed and sum(job.size for job in jobs) <= SMALL_BODY_BYTES

    def together(self, one: Job, other: Job) -> bool:
        if one.keys != other.keys:
            return False
        if self.alone or type(one.rows) is not type(other.rows) or not len(one.rows) or not len(other.rows):
            return False
        return isinstance(one.rows, list) or isinstance(other.rows, list) or one.rows.schema == other.rows.schema

    def answer(self, jobs: Sequence[Job]) -> list[bytes | RequestError]:
        """An answer for each of some jobs that go `together`. A batch that fails is halved until the fault is alone."""
        try:
            return list(self._answers(jobs))
        except Exception as error:
            if len(jobs) == 1:
                if not isinstance(error, rf.DataError | rf.SchemaError):
                    logger.warning("A request failed in the model.", exc_info=True)
                return [RequestError(f"{error!s:.2000}" or type(error).__name__)]
        return self.answer(jobs[: len(jobs) // 2]) + self.answer(jobs[len(jobs) // 2 :])

    def _answers(self, jobs: Sequence[Job]) -> Iterator[bytes]:
        wanted, size = {job.accept for job in jobs}, sum(job.size for job in jobs)
        if not isinstance(jobs[0].rows, list):
            output = self.predict(pa.concat_tables(job.rows for job in jobs), jobs[0].keys, size)
        elif (given := [record for job in jobs for record in job.rows]) and self.direct and wanted == {JSON}:
            output = self.direct.predict_records(given)
            self.served(given, size)
        else:
            output = self.predict(self.reader.table(given), size=size)
        ends = [*accumulate(len(job.rows) for job in jobs[:-1]), len(output)]
        listed = output if isinstance(output, list) else output.to_pylist() if JSON in wanted else []
        for job, start, end in zip(jobs, [0, *ends], ends, strict=False):
            if job.accept == JSON:
                answer = {"predictions": jsonable(listed[start:end])}
                yield to_json({**answer, "notes": job.notes} if job.notes else answer)
            elif job.notes:
                from relflow_tools.live.notes import with_notes

                yield ipc.write(with_notes(output[start:end], job.notes), job.accept)
            else:
                yield ipc.write(output[start:end], job.accept)

    def _fractional(self, columns: pa.Schema, places: list[Keys]) -> list[Keys]:
        """The places where the model takes a fraction, though it met none: quantities, and not labels."""
        if not places:
            return []
        reader = records.Reader(columns, places)
        for only in (places, None):
            with suppress(rf.DataError):
                self.model.predict(reader.table(reader.checked([example(reader.type, only)])), warn=False)
                return places
        half = len(places) // 2
        return self._fractional(columns, places[:half]) + self._fractional(columns, places[half:]) if half else []

    def _for_steps(self, given: list[Any]) -> pa.Table:
        """Steps get the types that they were trained with if the values fit, and the other columns they declare."""
        try:
            table = self.exact.table(self.exact.checked(given))
        except RequestError:
            table = self.reader.table(self.reader.checked(given))
        for name in self.declared:
            if any(name in record for record in given):
                try:
                    table = table.append_column(name, pa.array([record[name] for record in given]))
                except (KeyError, ValueError, OverflowError, pa.ArrowException):
                    raise RequestError(f"{rf.Address(name)}: give it in every record, with one type.") from None
        return table


def _listed(steps: Steps) -> list[Callable[..., Any]]:
    return [steps] if callable(steps) else list(steps or ())


def _numeric(branch: "rf.Branch", keys: Keys) -> Iterator[Keys]:
    """The places of the leaves whose datatype counts integers and floats as one family."""
    for leaf in branch.leaves:
        if any({int, float} <= set(typing.get_args(family)) for family in leaf.extension.types):
            yield (*keys, *map(str, leaf.source_keys))
    for child in branch.branches:
        yield from _numeric(child, (*keys, *map(str, child.source_keys)))
