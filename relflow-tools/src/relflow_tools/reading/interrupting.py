"""Lets Ctrl-C into a running query. DuckDB looks for signals only between tasks, and a join can be one task."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from relflow_tools.reading.engine import Connection


@contextmanager
def interruptible(connection: Connection) -> Iterator[None]:
    """Within the block, Ctrl-C or SIGTERM interrupts the connection's query, so that Python's handler can run."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def listen() -> None:
        while numbers := heard.recv(64):
            # Whoever listened before, such as the command line or an event loop, still hears them.
            with suppress(OSError):
                os.write(earlier, numbers)
            if signal.SIGINT in numbers or signal.SIGTERM in numbers:
                connection.interrupt()

    heard, wakeup = socket.socketpair()
    with heard, wakeup:
        wakeup.setblocking(False)
        earlier = signal.set_wakeup_fd(wakeup.fileno())
        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            wakeup.shutdown(socket.SHUT_WR)
            listener.join()
