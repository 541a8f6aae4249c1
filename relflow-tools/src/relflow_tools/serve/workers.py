"""Several processes that answer on one socket, and the parent that runs them and adds up their metrics.

uvicorn's own workers fall short in four ways. They restart a dead worker, which loads whatever file has the model's
path by then, so that one port could answer with two models. Each answers as soon as it has loaded, before the others
are known to have the same file. They outlive a parent that is killed. And they have no channel to add up metrics over.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import relflow as rf
from relflow_tools.serve.app import Application
from relflow_tools.serve.connections import server_of
from relflow_tools.serve.metrics import Families, added

#: A worker that takes longer over its metrics is counted with its last ones, and cannot hold up the others'.
_METRICS_SECONDS = 2.0


@dataclass
class _Worker:
    process: BaseProcess
    #: On this pipe the worker says that it is ready, and later asks for the metrics of all.
    asks: Connection
    #: On this one it is asked for its own.
    tells: Connection
    ready: bool = False
    owes: bool = False
    families: Families = field(default_factory=list)


def run_workers(
    build: Callable[[], Application], listener: socket.socket, count: int, announce: Callable[[], None]
) -> None:
    """Until a signal. If a worker dies, the others finish their requests and this raises, as one process would end."""
    try:
        recipe = pickle.dumps(build)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise rf.SchemaError(
            f"A step cannot be sent to the workers ({error}). Define it at the top level of a module."
        ) from None
    workers: list[_Worker] = []
    signals: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        impatient = bool(signals) and number == signal.SIGINT
        signals.append(number)
        for worker in workers:
            if impatient:
                worker.process.kill()
            else:
                _stop(worker, workers)

    with rf.signals.handled(on_signal):
        try:
            # A terminal sends Ctrl-C to the workers too, which inherit this until they can stop gracefully.
            with rf.signals.handled(signal.SIG_IGN, (signal.SIGINT,)):
                workers.extend(_start(recipe, listener, count) for _ in range(count))
            # The port is free, and refuses new clients, as soon as the workers have let go of it.
            listener.close()
            _supervise(workers, signals, announce)
        finally:
            for worker in workers:
                _stop(worker, workers)
                worker.asks.close()
            for worker in workers:
                worker.process.join()
                worker.tells.close()


def _start(recipe: bytes, listener: socket.socket, count: int) -> _Worker:
    # Neither torch's threads nor onnxruntime's survive a fork.
    context = multiprocessing.get_context("spawn")
    (asks, asking), (tells, telling) = context.Pipe(), context.Pipe()
    with asking, telling:
        process = context.Process(target=_work, args=(recipe, listener, count, asking, telling), name="relflow-worker")
        process.start()
    return _Worker(process, asks, tells)


def _stop(worker: _Worker, workers: list[_Worker]) -> None:
    """On Windows, terminate() kills at once. A worker that is serving also stops, gracefully, when its pipe closes."""
    if sys.platform == "win32" and all(each.ready for each in workers):
        worker.tells.close()
    else:
        worker.process.terminate()


def _supervise(workers: list[_Worker], signals: list[int], announce: Callable[[], None]) -> None:
    running, identities = {worker.asks: worker for worker in workers}, set[str]()
    while running:
        for worker in running.values() if signals else ():
            _stop(worker, workers)  # One may have started after the signal.
        heard = wait([*running, *(worker.process.sentinel for worker in running.values())])
        for worker in [each for each in running.values() if each.asks in heard or each.process.sentinel in heard]:
            try:
                if not worker.asks.poll():
                    raise EOFError
                message = worker.asks.recv()
            except (EOFError, OSError):
                del running[worker.asks]
                worker.process.join()
                if not signals:
                    raise rf.RelflowError(
                        f"Worker {worker.process.pid} ended with the code {worker.process.exitcode}, so the server "
                        "has stopped. Start it again. If the code is -9, it may have run out of memory."
                    ) from None
                continue
            if isinstance(message, Exception):
                raise message
            if worker.ready:
                with suppress(OSError):
                    worker.asks.send(_metrics_of(workers))
                continue
            worker.ready = True
            identities.add(message)
            if len(identities) > 1:
                raise rf.ModelFileError("The model's file changed while the workers loaded it. Start the server again.")
            if all(each.ready for each in workers):
                for each in workers:
                    with suppress(OSError):
                        each.asks.send(None)
                announce()


def _metrics_of(workers: list[_Worker]) -> Families:
    """A worker that has stopped keeps its last figures, so that no counter falls."""
    for worker in workers:
        with suppress(EOFError, OSError):
            if worker.owes and worker.tells.poll():
                worker.families, worker.owes = worker.tells.recv(), False
            if not worker.owes:
                worker.tells.send(None)
                worker.owes = True
    for worker in workers:
        with suppress(EOFError, OSError):
            if worker.tells.poll(_METRICS_SECONDS):
                worker.families, worker.owes = worker.tells.recv(), False
    return added(worker.families for worker in workers)


def _work(recipe: bytes, listener: socket.socket, count: int, asking: Connection, telling: Connection) -> None:
    import joblib

    # Read as torch loads. Each worker would otherwise take every core. joblib knows a container's share of them.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, joblib.cpu_count() // count)))
    try:
        app: Application = pickle.loads(recipe)()
    except (rf.RelflowError, OSError) as error:
        with suppress(OSError):
            asking.send(error)
        return
    server, own, turn = server_of(app, workers=count), app.service.families, threading.Lock()

    def stop(sig: int = 0, frame: object = None) -> None:
        """uvicorn would take the terminal's Ctrl-C, after the parent's SIGTERM, for a second one."""
        server.should_exit = True

    def tell() -> None:
        with suppress(EOFError, OSError):
            while True:
                telling.recv()
                telling.send(own())
        stop()  # The parent is gone.

    def of_all() -> Families:
        with turn, suppress(EOFError, OSError):
            asking.send(None)
            families: Families = asking.recv()
            return families
        return own()

    server.handle_exit, app.service.shown = stop, of_all  # type: ignore[method-assign]
    # No worker answers until all have loaded, and the same model.
    with suppress(EOFError, OSError):
        asking.send(app.identity)
        asking.recv()
        threading.Thread(target=tell, daemon=True).start()
        server.run([listener])
