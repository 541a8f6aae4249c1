"""`relflow serve`."""

import os
from typing import Annotated

import typer

import relflow_tools as tools
from relflow_tools.cli.options import Accelerator, PredictingFile, Preprocess, steps


def serve(
    model: PredictingFile,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port, or 0 for any free one.")] = 8000,
    token: Annotated[str | None, typer.Option(help="A bearer token to ask for. By default, $RELFLOW_TOKEN.")] = None,
    preprocess: Preprocess = None,
    postprocess: Annotated[
        list[str] | None, typer.Option(metavar="MODULE:NAME", help="A postprocess step. Repeat it for several.")
    ] = None,
    max_bytes: Annotated[int, typer.Option(help="A larger body gets 413.")] = 2**23,
    max_depth: Annotated[int, typer.Option(help="Deeper nesting gets 422.")] = 72,
    max_rows: Annotated[int, typer.Option(help="More records in one request get 422.")] = 1000,
    max_queue: Annotated[int, typer.Option(help="With this many requests waiting, the next gets 503.")] = 256,
    timeout: Annotated[float, typer.Option(help="Seconds that a client may take to send or to read.")] = 30.0,
    max_connections: Annotated[int, typer.Option(help="With this many open, the next gets 503.")] = 512,
    max_upload_bytes: Annotated[int, typer.Option(help="An upload gets 503 when all unfinished ones hold more.")] = 2
    ** 27,
    workers: Annotated[int, typer.Option(help="Processes that answer on the port. Each has the limits above.")] = 1,
    accelerator: Accelerator = None,
) -> None:
    """Answer JSON and Arrow requests over HTTP."""

    tools.serve(
        model,
        host=host,
        port=port,
        preprocess=steps(preprocess),
        postprocess=steps(postprocess, "postprocess"),
        # Not typer's envvar, which takes an empty variable for no token and would leave the server open.
        token=os.environ.get("RELFLOW_TOKEN") if token is None else token,
        limits=tools.Limits(max_bytes, max_depth, max_rows, max_queue, timeout, max_connections, max_upload_bytes),
        workers=workers,
        accelerator=accelerator,
    )
