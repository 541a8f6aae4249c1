"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.types import Message, Receive, Scope, Send

import relflow as rf
from relflow_data.steps import Steps
from relflow_tools.models.load import AnyModel
from relflow_tools.serve import ipc
from relflow_tools.serve.admission import Admission
from relflow_tools.serve.batcher import Batcher
from relflow_tools.serve.identity import HEADER, identified
from relflow_tools.serve.limits import Limits, RequestError
from relflow_tools.serve.metrics import Drift, Families, Metrics, exposition
from relflow_tools.serve.openapi import describe
from relflow_tools.serve.predictor import JSON, SMALL_BODY_BYTES, Job, Predictor
from relflow_tools.serve.raw_rows import RawRows

_MEDIA_TYPES = (JSON, ipc.STREAM, ipc.FILE)
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 503: {"retry-after": "1"}}

#: From a body, its media type and that of its answer.
_Read = Callable[[bytes, str, str], Awaitable[Job]]


def create_app(
    model: AnyModel,
    *,
    preprocess: Steps = None,
    postprocess: Steps = None,
    token: str | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI application with the routes /predict, /score, /health, /metrics and /openapi.json.

    Args:
        model: A model, a scorer, or the path of a saved or exported model. Serving changes nothing in it.
        preprocess: The steps that the model was trained with.
        postprocess: Steps that run on each request's predictions.
        token: The bearer token that every route but /health asks for.
        limits: Bounds on requests.
    """
    check_token(token)
    return application(model, preprocess, postprocess, token, limits or Limits(), None)


def check_token(token: str | None) -> None:
    if token is not None and not (token and all("!" <= each <= "~" for each in token)):
        raise rf.SchemaError("The token is empty, or cannot go in a header. Use visible ASCII characters only.")


def application(
    model: AnyModel, preprocess: Steps, postprocess: Steps, token: str | None, limits: Limits, accelerator: str | None
) -> "Application":
    loaded, identity = identified(model, accelerator)
    return Application(Service(Predictor(loaded, preprocess, postprocess, limits), token), identity)


class Application(FastAPI):
    def __init__(self, service: "Service", identity: str | None) -> None:
        # FastAPI's own documentation pages load their scripts from a CDN. From 0.142 on it also reports requests and
        # errors to OpenTelemetry, wherever the environment points that. Earlier versions ignore the argument.
        silent: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
        super().__init__(openapi_url=None, exception_handlers={RequestError: _refuse}, telemetry=silent)
        self.service, self.identity = service, identity
        self.stamp = [] if identity is None else [(HEADER.encode(), identity.encode())]
        self.openapi_schema = service.description
        self.add_route("/predict", service.predict, ["POST"])
        self.add_route("/score", service.score, ["POST"])
        self.add_route("/health", service.health)
        self.add_route("/metrics", service.metrics)
        self.add_route("/openapi.json", service.openapi)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Outside all middleware, so that even the answer to a fault names the model."""

        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *self.stamp]
            await send(message)

        await super().__call__(scope, receive, stamped)


class Service:
    def __init__(self, predictor: Predictor, token: str | None) -> None:
        self.predictor, self.limits, self.token = predictor, predictor.limits, token
        self.raw_rows = RawRows(predictor)
        self.description = describe(predictor, self.raw_rows.describe(), token is not None)
        self.queued = self.queued_bytes = self.uploading = 0
        self.counts = Metrics(lambda: self.queued, lambda: self.uploading)
        #: What /metrics shows. A worker puts the sum over all workers here.
        self.shown: Callable[[], Families] = self.families
        self.drift = Drift(
            predictor.model.training_summary,
            predictor.summarize,
            lambda address, records: self.counts.unlike.labels(address).inc(records),
        )
        predictor.served = self.drift.add
        self.batcher = Batcher(predictor, self.counts.rows.observe)
        self.admission = Admission(self.batcher.answer)
        self._reading = ThreadPoolExecutor(1, thread_name_prefix="relflow-read")

    async def predict(self, request: Request) -> Response:
        return await self._counted(request, _MEDIA_TYPES, self._read)

    async def score(self, request: Request) -> Response:
        return await self._counted(request, (JSON,), self.raw_rows.read)

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        return Response(exposition(await asyncio.to_thread(self.shown)), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def openapi(self, request: Request) -> Response:
        self._authorize(request)
        return _json(self.description)

    def families(self) -> Families:
        """This process's metrics. It may wait for the model, so it is not for the event loop's thread."""
        if self.drift.due():
            self.batcher.between_batches(self.drift.judge)
        return self.counts.families()

    async def _counted(self, request: Request, takes: tuple[str, ...], read: _Read) -> Response:
        start = time.perf_counter()
        try:
            response = await self._answer(request, takes, read)
        except RequestError as error:
            response = await _refuse(request, error)
        self.counts.requests.labels(response.status_code).inc()
        self.counts.seconds.observe(time.perf_counter() - start)
        return response

    async def _answer(self, request: Request, takes: tuple[str, ...], read: _Read) -> Response:
        self._authorize(request)
        [given, *_] = _media_types(request.headers.get("content-type", JSON))
        if given not in takes:
            raise RequestError(f"Set Content-Type to {'one of ' if takes[1:] else ''}{', '.join(takes)}.", 415)
        accept = next((each for each in _media_types(request.headers.get("accept", "")) if each in _MEDIA_TYPES), given)
        body = await self._body(request)
        if self.queued >= self.limits.max_queue:
            raise RequestError(f"{self.queued:,} requests are waiting. Try again, or raise --max-queue.", 503)
        self.limits.check_uploads(self.queued_bytes + len(body), "Waiting requests")
        self.queued, self.queued_bytes = self.queued + 1, self.queued_bytes + len(body)
        try:
            answer = await self.admission.answer(len(body), lambda: read(body, given, accept))
        finally:
            self.queued, self.queued_bytes = self.queued - 1, self.queued_bytes - len(body)
        return Response(answer, media_type=accept) if isinstance(answer, bytes) else await _refuse(request, answer)

    async def _read(self, body: bytes, given: str, accept: str) -> Job:
        if given == JSON and len(body) <= SMALL_BODY_BYTES:
            return self.predictor.read(body, given, accept)
        return await asyncio.get_running_loop().run_in_executor(self._reading, self.predictor.read, body, given, accept)

    def _authorize(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
                raise RequestError("Send the server's token, as Authorization: Bearer TOKEN.", 401)

    async def _body(self, request: Request) -> bytes:
        self.limits.check_bytes(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.limits.timeout):
                    while (message := await request.receive())["type"] == "http.request":
                        body += (chunk := message.get("body", b""))
                        self.uploading += len(chunk)
                        self.limits.check_bytes(len(body))
                        if not message.get("more_body"):
                            return bytes(body)
                        # Only now, so that stalled uploads do not shut out a request that arrives whole.
                        self.limits.check_uploads(self.uploading, "Unfinished uploads")
        finally:
            self.uploading -= len(body)
        raise RequestError(f"The body did not arrive within {self.limits.timeout:g} seconds.", 408)


def _media_types(header: str) -> list[str]:
    return [each.partition(";")[0].strip().lower() for each in header.split(",")]


async def _refuse(request: Request, error: RequestError) -> Response:
    return _json({"detail": str(error)}, error.status)


def _json(content: Any, status: int = 200) -> Response:
    # Escaped to ASCII, since a message may quote text that UTF-8 cannot hold.
    return Response(json.dumps(content), status, _HEADERS.get(status), JSON)
