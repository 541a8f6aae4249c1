"""The routes."""

import asyncio
import hmac
import json
import os
import time
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

import relflow as rf
from relflow_tools.serving import ipc
from relflow_tools.serving.batching import Batcher
from relflow_tools.serving.drift import Drift
from relflow_tools.serving.limits import Limits, RequestError
from relflow_tools.serving.openapi import describe
from relflow_tools.serving.predictor import JSON, Predictor, Steps

_MEDIA_TYPES = (JSON, ipc.STREAM, ipc.FILE)
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 503: {"retry-after": "1"}}
# A JSON body of this size is read in less time than it takes to hand it to a thread.
_SMALL = 2**16


def create_app(
    model: rf.Model | str | os.PathLike[str],
    *,
    preprocess: Steps = None,
    postprocess: Steps = None,
    token: str | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI application with the routes /predict, /health, /metrics and /openapi.json.

    Args:
        model: A model, or the path of a saved one. Serving changes nothing in it.
        preprocess: The steps that the model was trained with.
        postprocess: Steps that run on each request's predictions.
        token: The bearer token that every route but /health asks for.
        limits: Bounds on requests.
    """
    if token is not None and not (token and all("!" <= each <= "~" for each in token)):
        raise rf.SchemaError("The token is empty, or cannot go in a header. Use visible ASCII characters only.")
    loaded = model if isinstance(model, rf.Model) else rf.Model.load(model)
    routes = _Routes(Predictor(loaded, preprocess, postprocess, limits or Limits()), token)
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(openapi_url=None, exception_handlers={RequestError: _refuse})
    app.openapi_schema = routes.description
    app.add_route("/predict", routes.predict, ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    app.add_route("/openapi.json", routes.openapi)
    return app


class _Routes:
    def __init__(self, predictor: Predictor, token: str | None) -> None:
        self.predictor, self.limits, self.token = predictor, predictor.limits, token
        self.description = describe(predictor, token is not None)
        self.queued = 0
        self.registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter("relflow_requests", "Requests to /predict.", ["status"], registry=registry)
        self.seconds = prometheus.Histogram("relflow_request_seconds", "Time to answer.", registry=registry)
        buckets = [2**power for power in range(11)]
        rows = prometheus.Histogram("relflow_batch_rows", "Records in a batch.", buckets=buckets, registry=registry)
        prometheus.Gauge("relflow_queue", "Requests in hand.", registry=registry).set_function(lambda: self.queued)
        unlike = prometheus.Counter(
            "relflow_unlike_training",
            "Records among which a field was unlike training's.",
            ["field"],
            registry=registry,
        )
        self.drift = Drift(
            predictor.model.training_summary,
            lambda table: predictor.model.summarize(table, preprocess=predictor.before),
            lambda address, records: unlike.labels(address).inc(records),
        )
        predictor.served = self.drift.add
        prometheus.ProcessCollector(registry=registry)
        self.batcher = Batcher(predictor, rows.observe)

    async def predict(self, request: Request) -> Response:
        start = time.perf_counter()
        try:
            response = await self._predict(request)
        except RequestError as error:
            response = await _refuse(request, error)
        self.requests.labels(response.status_code).inc()
        self.seconds.observe(time.perf_counter() - start)
        return response

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        await self.batcher.between_batches(self.drift.judge)
        return Response(prometheus.generate_latest(self.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def openapi(self, request: Request) -> Response:
        self._authorize(request)
        return _json(self.description)

    async def _predict(self, request: Request) -> Response:
        self._authorize(request)
        [given, *_] = _media_types(request.headers.get("content-type", JSON))
        if given not in _MEDIA_TYPES:
            raise RequestError(f"Set Content-Type to one of {', '.join(_MEDIA_TYPES)}.", 415)
        accept = next((each for each in _media_types(request.headers.get("accept", "")) if each in _MEDIA_TYPES), given)
        body = await self._body(request)
        if self.queued >= self.limits.max_queue:
            raise RequestError(f"{self.queued:,} requests are waiting. Try again, or raise --max-queue.", 503)
        self.queued += 1
        try:
            if given == JSON and len(body) <= _SMALL:
                job = self.predictor.read(body, given, accept)
            else:
                job = await asyncio.to_thread(self.predictor.read, body, given, accept)
            answer = await self.batcher.answer(job)
        finally:
            self.queued -= 1
        return Response(answer, media_type=accept) if isinstance(answer, bytes) else await _refuse(request, answer)

    def _authorize(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
                raise RequestError("Send the server's token, as Authorization: Bearer TOKEN.", 401)

    async def _body(self, request: Request) -> bytes:
        self.limits.check_bytes(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self.limits.timeout):
                async for chunk in request.stream():
                    body += chunk
                    self.limits.check_bytes(len(body))
        except (TimeoutError, ClientDisconnect):
            raise RequestError(f"The body did not arrive within {self.limits.timeout:g} seconds.", 408) from None
        return bytes(body)


def _media_types(header: str) -> list[str]:
    return [each.partition(";")[0].strip().lower() for each in header.split(",")]


async def _refuse(request: Request, error: RequestError) -> Response:
    return _json({"detail": str(error)}, error.status)


def _json(content: Any, status: int = 200) -> Response:
    # Escaped to ASCII, since a message may quote text that UTF-8 cannot hold.
    return Response(json.dumps(content), status, _HEADERS.get(status), JSON)
