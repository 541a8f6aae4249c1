"""Bounds the memory of decoded requests. A body can grow a hundredfold, so it waits for its turn as bytes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from relflow_tools.serve.limits import RequestError
from relflow_tools.serve.predictor import SMALL_BODY_BYTES, Job

#: The total size of the requests that one lane has decoded at a time. A larger request has its lane to itself.
_LANE_BYTES = 2**20


class Admission:
    """Small requests have their own lane, so that they do not wait behind a line of large ones."""

    def __init__(self, answer: Callable[[Job], Awaitable[bytes | RequestError]]) -> None:
        self._answer, self._small, self._large = answer, _Lane(), _Lane()

    async def answer(self, size: int, read: Callable[[], Awaitable[Job]]) -> bytes | RequestError:
        """`size` is the body's. If it expands to more than there is room for, it is dropped and read again later."""
        while True:
            lane = self._small if size <= SMALL_BODY_BYTES else self._large
            await lane.enter(size)
            try:
                job = await read()
                needed = max(size, job.size)
                in_its_lane = lane is self._large or needed <= _LANE_BYTES
                if needed == size or (in_its_lane and lane.fits(needed, instead_of=size)):
                    lane.held, size = lane.held + needed - size, needed
                    return await self._answer(job)
                del job
            finally:
                lane.leave(size)
            size = needed


class _Lane:
    """A semaphore that counts bytes, and lets in the oldest request first."""

    def __init__(self) -> None:
        self.held = 0
        self._line: deque[tuple[int, asyncio.Future[None]]] = deque()

    def fits(self, size: int, instead_of: int = 0) -> bool:
        others = self.held - instead_of
        return not others or others + size <= _LANE_BYTES

    async def enter(self, size: int) -> None:
        if not self._line and self.fits(size):
            self.held += size
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line.append((size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.leave(0 if turn.cancelled() else size)
            raise

    def leave(self, size: int) -> None:
        self.held -= size
        while self._line and (self._line[0][1].cancelled() or self.fits(self._line[0][0])):
            size, turn = self._line.popleft()
            if not turn.cancelled():
                self.held += size
                turn.set_result(None)
