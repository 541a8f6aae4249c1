"""The listening socket, and shutting down."""

import functools
import ipaddress
import logging
import os
import socket

import relflow as rf
from relflow_data.steps import Steps
from relflow_tools.models.load import AnyModel
from relflow_tools.serve.app import application, check_token
from relflow_tools.serve.connections import server_of
from relflow_tools.serve.limits import Limits
from relflow_tools.serve.workers import run_workers

logger = logging.getLogger("relflow.serve")


def serve(
    model: AnyModel,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    preprocess: Steps = None,
    postprocess: Steps = None,
    token: str | None = None,
    limits: Limits | None = None,
    workers: int = 1,
    accelerator: str | None = None,
) -> None:
    """Serve `create_app` until SIGTERM or Ctrl-C, answer the requests in hand, and return. Port 0 is any free one.

    With several `workers`, each is a new process that loads the model from its path, and imports the steps.
    """
    check_token(token)
    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise rf.SchemaError(f"--workers is {workers!r}. Give a whole number above 0.")
    if workers > 1 and not isinstance(model, str | os.PathLike):
        raise rf.SchemaError("Each worker loads the model from a file. Save or export it, and pass the path.")
    build = functools.partial(application, model, preprocess, postprocess, token, limits or Limits(), accelerator)
    server = server_of(build()) if workers == 1 else None
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if token is None and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach %s can use the model. Set --token or RELFLOW_TOKEN.", address)

        def announce() -> None:
            logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)

        if server is None:
            run_workers(build, listener, workers, announce)
            return
        # Having drained, uvicorn raises the signal again, for the handler that it found.
        with rf.signals.handled(server.handle_exit):
            announce()
            server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise rf.SchemaError("--host is empty. Name an address, or 0.0.0.0 for every interface.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise rf.SchemaError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
