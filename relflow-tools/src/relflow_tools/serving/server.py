"""The listening socket, its connections, and shutting down."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import threading
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

import relflow as rf
from relflow_tools.serving.app import create_app
from relflow_tools.serving.limits import Limits
from relflow_tools.serving.predictor import Steps

logger = logging.getLogger("relflow.serve")


def serve(
    model: rf.Model | str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    preprocess: Steps = None,
    postprocess: Steps = None,
    token: str | None = None,
    limits: Limits | None = None,
) -> None:
    """Serve `create_app` until SIGTERM or Ctrl-C, answer the requests in hand, and return. Port 0 is any free one."""
    limits = limits or Limits()
    app = create_app(model, preprocess=preprocess, postprocess=postprocess, token=token, limits=limits)
    server = server_of(app, limits.timeout)
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if token is None and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach %s can use the model. Set --token or RELFLOW_TOKEN.", address)
        # Having drained, uvicorn raises the signal again, for the handler that it found.
        stops = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, server.handle_exit) for number in stops}
        try:
            logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
            server.run([listener])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def server_of(app: FastAPI, timeout: float) -> uvicorn.Server:
    class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        """uvicorn waits for ever on a client that does not finish its headers, or does not read its answer."""

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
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
                self._timer = self.loop.call_later(timeout, self._watch, self.cycle if idle else self)

    config = uvicorn.Config(app, http=Connection, ws="none", proxy_headers=False, access_log=False, log_config=None)
    return uvicorn.Server(config)


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise rf.SchemaError("--host is empty. Name an address, or 0.0.0.0 for every interface.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise rf.SchemaError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
