"""Named pipes between the ranks of one machine.

A training step gathers a small value about 15 times. Between two ranks, `all_gather_object` over gloo takes 2.3 ms of
each one's CPU for that, which would be 35 ms a step. These pipes take 0.02 ms (torch 2.13, Linux, two cores).
"""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path


def _widen(end: Connection) -> int:
    """The bytes that the pipe holds, if the system lets it hold more than usual, and otherwise 0."""
    import fcntl  # Windows has neither this nor named pipes.

    try:
        return fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, 2**20)
    except (AttributeError, OSError):
        return 0


class Pipes:
    """One rank's ends of a pipe to and from each other rank. They lie in `folder`, which only this user can enter."""

    def __init__(self, folder: Path, rank: int, size: int, barrier: Callable[[], object]) -> None:
        self.rank = rank
        # Both ends of a pair reach it in the same round, so no rank waits for one that waits for it.
        others = sorted(set(range(size)) - {rank}, key=lambda other: (rank + other) % size)
        for other in others:
            os.mkfifo(folder / f"{rank}-{other}")
        barrier()
        self.ends: dict[int, list[Connection]] = {
            other: [
                Connection(
                    os.open(folder / f"{sender}-{receiver}", os.O_WRONLY if sender == rank else os.O_RDONLY),
                    readable=sender != rank,
                    writable=sender == rank,
                )
                for sender, receiver in sorted([(rank, other), (other, rank)])
            ]
            for other in others
        }
        # Two ranks can then both write a gradient before either reads, instead of taking turns in small pieces.
        self._room = min((_widen(end) for pair in self.ends.values() for end in pair if end.writable), default=0)

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's `message`, in rank order."""
        messages = [message] * (len(self.ends) + 1)
        fits = len(message) < self._room * 3 // 4
        for other, pair in self.ends.items():
            for end in sorted(pair, key=lambda end: not end.writable) if fits else pair:
                if end.writable:
                    end.send_bytes(message)
                else:
                    messages[other] = end.recv_bytes()
        return messages
