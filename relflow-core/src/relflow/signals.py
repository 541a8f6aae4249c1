"""Ctrl-C and SIGTERM. Every change to how a process handles them goes through here."""

import _thread
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)
#: Long enough for the finalizer or callback that swallowed an interrupt to have returned.
_RETRY_SECONDS = 0.05


def handle(number: int, handler: Any) -> None:
    """Set a signal's handler. Only the main thread has any, and one that was set outside Python reads as None."""
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


@contextmanager
def handled(handler: Any, numbers: tuple[int, ...] = STOPS) -> Iterator[None]:
    """Use `handler` within the block, or with None the present ones. Then put back those from before."""
    with ExitStack() as stack:
        for number in numbers:
            if (before := signal.getsignal(number)) is not None:
                stack.callback(handle, number, before)
                handle(number, handler)
        yield


@contextmanager
def postponed() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect only once the block has ended."""
    caught: list[int] = []
    try:
        with handled(lambda number, _: caught.append(number)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)


@contextmanager
def interrupting(interrupt: Callable[[], object]) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, call `interrupt` from another thread, since no handler runs during a long call into C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def listen() -> None:
        while numbers := heard.recv(64):
            # Whoever listened before, such as the command line or an event loop, still hears them.
            with suppress(OSError):
                os.write(earlier, numbers)
            if any(number in STOPS for number in numbers):
                interrupt()

    with _listening() as (heard, wakeup, earlier):
        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            wakeup.shutdown(socket.SHUT_WR)
            listener.join()


@contextmanager
def _listening() -> Iterator[tuple[socket.socket, socket.socket, int]]:
    """Both ends of a socket that gets each signal's number, whatever its handler, and the descriptor before it."""
    heard, wakeup = socket.socketpair()
    with heard, wakeup:
        wakeup.setblocking(False)
        earlier = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
        try:
            yield heard, wakeup, earlier
        finally:
            signal.set_wakeup_fd(earlier)


@contextmanager
def stopping_quietly() -> Iterator[None]:
    """How a command ends on either signal: it unwinds, which removes its temporary files, and says nothing.

    It exits with 130 or 143, whatever error a library has made of the signal.
    """
    with _listening() as (heard, _, _), handled(_as_ctrl_c, (signal.SIGTERM,)), ExitStack() as stack:
        heard.setblocking(False)
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = _unraisable
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=_leave_child_alone)
            if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
                # A job in the background stays deaf to Ctrl-C, but needs its handler for SIGTERM.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield
        except BaseException as error:
            numbers = [signal.SIGINT.value] if isinstance(error, KeyboardInterrupt) else []
            with suppress(BlockingIOError):
                numbers += [each for each in heard.recv(2**16) if each in STOPS]
            # A server that has stopped gracefully has succeeded.
            if not numbers or (isinstance(error, SystemExit) and not error.code):
                raise
            sys.exit(128 + max(numbers))


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """Whatever Ctrl-C would do at this moment. In a fit, that is to end the step and save it."""
    if callable(handler := signal.getsignal(signal.SIGINT)):
        handler(signal.SIGINT, frame)


def _unraisable(event: Any) -> None:
    """Python would print an interrupt that lands in a finalizer, and carry on."""
    if isinstance(event.exc_value, KeyboardInterrupt):
        threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(event)


def _leave_child_alone() -> None:
    """SIGTERM is how a parent ends its workers."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
