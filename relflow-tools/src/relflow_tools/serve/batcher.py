"""Micro-batching without a timer: what arrives while the model runs is its next batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from relflow_tools.serve.limits import RequestError
from relflow_tools.serve.predictor import Job, Predictor

_Waiting = tuple[Job, asyncio.Future[bytes | RequestError]]

#: Waiting for a batch costs a lone client time. So after a quick request that came alone, this many are answered at
#: once, and then the server checks again whether requests arrive together.
_UNBATCHED_STREAK = 15


class Batcher:
    def __init__(self, predictor: Predictor, observe: Callable[[int], None]) -> None:
        self._predictor, self._observe = predictor, observe
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="relflow-model")
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None
        self._unbatched_left = 0

    async def answer(self, job: Job) -> bytes | RequestError:
        if self._unbatched_left and self._worker and self._worker.done() and self._predictor.quick([job]):
            self._unbatched_left -= 1
            self._observe(len(job.rows))
            return self._predictor.answer([job])[0]
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bytes | RequestError] = loop.create_future()
        self._waiting.append((job, future))
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        return await future

    def between_batches(self, task: Callable[[], None]) -> None:
        """Run it in the model's thread, where the user's steps need not be safe for threads."""
        self._thread.submit(task).result()

    async def _work(self) -> None:
        while self._waiting:
            await self._gather()
            batch = self._take()
            jobs = [job for job, _ in batch]
            self._unbatched_left = 0 if self._waiting or jobs[1:] else _UNBATCHED_STREAK
            self._observe(sum(len(job.rows) for job in jobs))
            if self._predictor.quick(jobs):
                answers = self._predictor.answer(jobs)
            else:
                answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._predictor.answer, jobs)
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.done():
                    future.set_result(answer)

    async def _gather(self) -> None:
        """Let in the requests that have reached their sockets. Each takes three turns of the loop, and no sleep."""
        count = 0
        while count < len(self._waiting):
            count = len(self._waiting)
            for _ in range(3):
                await asyncio.sleep(0)

    def _take(self) -> list[_Waiting]:
        """The oldest request, and those that can go with it."""
        first, *others = self._waiting
        batch, self._waiting, room = [first], [], self._predictor.limits.max_rows - len(first[0].rows)
        for each in others:
            if len(each[0].rows) <= room and self._predictor.together(first[0], each[0]):
                batch.append(each)
                room -= len(each[0].rows)
            else:
                self._waiting.append(each)
        return batch
