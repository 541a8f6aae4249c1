"""The bodies of /score: rows of the flat tables and a time, which become records by the model's spec."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import relflow as rf
from relflow_data.provenance import remembered_roles
from relflow_tools.serve import records
from relflow_tools.serve.limits import RequestError
from relflow_tools.serve.predictor import Job, Predictor

_EXPECTED_BODY = 'Send {"at": TIME, "tables": {NAME: [ROW, ...]}}.'

logger = logging.getLogger("relflow.serve")


class RawRows:
    def __init__(self, predictor: Predictor) -> None:
        self._limits = predictor.limits
        self._builder, self._keys = None, tuple[str, ...]()
        self._reason = "The model has no spec to build records by. relflow fit keeps that of relflow nest's records."
        # The builder takes one thread at a time. It has its own, so that /predict does not wait for it.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="relflow-nest")
        # A model whose spec cannot be used still answers /predict.
        try:
            if (roles := remembered_roles(predictor.model)) and roles.spec is not None:
                from relflow_tools.live import RecordBuilder

                self._builder, self._keys = RecordBuilder(predictor.model.provenance), roles.keys
                self._builder.prepare()
        except rf.DataError as error:
            # Planning ran out of time or memory, which a request tries again.
            logger.warning("/score is not ready. %s", error)
        except rf.RelflowError as error:
            self._builder, self._reason = None, str(error)
            logger.warning("/predict takes whole records, but /score cannot take raw rows. %s", error)

    def describe(self) -> dict[str, Any] | None:
        return None if self._builder is None else self._builder.describe()

    async def read(self, body: bytes, media_type: str, accept: str) -> Job:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._job, body, accept)

    def _job(self, body: bytes, accept: str) -> Job:
        if self._builder is None:
            raise RequestError(f"{self._reason} Send whole records to /predict.", 404)
        from relflow_tools.live.notes import notes_of

        given = records.decode(body, self._limits)
        if not isinstance(given, dict) or given.keys() - {"at"} != {"tables"}:
            found = f"has the keys {list(given)!r:.200}" if isinstance(given, dict) else "is not an object"
            raise RequestError(f"The body {found}. {_EXPECTED_BODY}")
        tables = given["tables"]
        # The builder's other inputs, such as paths, are not for a client to name.
        if not isinstance(tables, dict) or not all(isinstance(rows, list) for rows in tables.values()):
            raise RequestError(f"tables is not an object of lists of rows. {_EXPECTED_BODY}")
        try:
            built = self._builder.records(tables, given.get("at"))
        except rf.RelflowError as error:
            raise RequestError(f"{error!s:.2000}") from None
        self._limits.check_rows(len(built))
        return Job(built.replace_schema_metadata(), accept, built.nbytes, keys=self._keys, notes=notes_of(built))
