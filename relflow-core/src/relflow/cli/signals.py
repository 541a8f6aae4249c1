"""Ctrl-C and SIGTERM end a command in one way: it unwinds, which takes its temporary files away, and says nothing."""

import _thread
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

#: Long enough for the finalizer or callback that swallowed an interrupt to have returned.
_RETRY_SECONDS = 0.05


@contextmanager
def stopping_quietly() -> Iterator[None]:
    """Exits with 130 or 143 if the block fails after a signal, whatever error a library has made of that."""
    with ExitStack() as stack:
        # Python writes each signal's number here, whoever's handler is in place at the time.
        heard, wakeup = (stack.enter_context(end) for end in socket.socketpair())
        heard.setblocking(False)
        wakeup.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False))
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _as_ctrl_c))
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
                numbers += [each for each in heard.recv(2**16) if each in (signal.SIGINT, signal.SIGTERM)]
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
