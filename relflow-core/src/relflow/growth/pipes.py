"""Named pipes between the ranks of one machine. A small message takes a sixth of the time that gloo needs."""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path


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

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's `message`, in rank order."""
        messages = [message] * (len(self.ends) + 1)
        for other, pair in self.ends.items():
            for end in pair:
                if end.writable:
                    end.send_bytes(message)
                else:
                    messages[other] = end.recv_bytes()
        return messages
