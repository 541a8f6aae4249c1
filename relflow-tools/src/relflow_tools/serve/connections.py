"""uvicorn's server, with a cap on connections and no patience for a client that stalls."""

import asyncio
import json
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from relflow_tools.serve.app import Application

#: Closing a socket with unread bytes resets it, and the client may lose its refusal. So this many refused
#: connections at a time stay open for this long. With the default cap, all fit in the usual 1,024 open files.
_MOST_LINGERING, _LINGER_SECONDS = 128, 1.0


def server_of(app: Application, timeout: float | None = None, workers: int = 1) -> uvicorn.Server:
    limits, lingering = app.service.limits, set[asyncio.BaseTransport]()
    patience = timeout or limits.timeout
    refusal = _refusal(limits.max_connections, app.stamp)

    class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        """uvicorn waits for ever on a client that does not finish its headers, or does not read its answer."""

        def connection_made(self, transport: asyncio.Transport) -> None:
            # uvicorn's own limit keeps the connections past it, and fails requests on those within it too.
            if len(self.connections) >= limits.max_connections:
                app.service.counts.refused.inc()
                transport.set_protocol(_Refused(transport, refusal, lingering))
                return
            super().connection_made(transport)
            self.transport = _HeadWithBody(transport)
            # asyncio leaves this off for a socket that it is handed, and each answer would wait 40 ms.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._watch(self)

        def connection_lost(self, error: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(error)

        def _watch(self, idle_after: Any) -> None:
            """Drop the client if it was its turn at the last look, and still is, with no new request since."""
            idle = self.cycle is None or self.cycle.response_complete or self.flow.write_paused
            if idle and self.cycle is idle_after:
                self.transport.abort()
            else:
                self._timer = self.loop.call_later(patience, self._watch, self.cycle if idle else self)

    # On Windows, uvicorn picks an event loop that can share a socket only if it is told of the other workers.
    config = uvicorn.Config(
        app, http=Connection, workers=workers, ws="none", proxy_headers=False, access_log=False, log_config=None
    )
    return uvicorn.Server(config)


class _HeadWithBody:
    """Sends an answer's head with its body. uvicorn writes them apart, which wakes the client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/1.1 200 "):
            self._head = data
            # No body follows the head of an answer to HEAD.
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            self._flush(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self, body: bytes = b"") -> None:
        data, self._head = self._head + body, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)


class _Refused(asyncio.Protocol):
    """Answers at once, and throws away what the client sends."""

    def __init__(self, transport: asyncio.Transport, answer: bytes, lingering: set[asyncio.BaseTransport]) -> None:
        self._transport, self._lingering = transport, lingering
        lingering.add(transport)
        transport.write(answer)
        wait = _LINGER_SECONDS if len(lingering) <= _MOST_LINGERING else 0
        self._timer = asyncio.get_running_loop().call_later(wait, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._lingering.discard(self._transport)


def _refusal(most: int, stamp: list[tuple[bytes, bytes]]) -> bytes:
    body = json.dumps({"detail": f"{most:,} connections are open. Try again, or raise --max-connections."}).encode()
    lines = [b"HTTP/1.1 503 Service Unavailable", b"retry-after: 1", b"connection: close", *map(b": ".join, stamp)]
    return b"\r\n".join([*lines, b"content-type: application/json", b"content-length: %d" % len(body), b"", body])
