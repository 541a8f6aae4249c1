"""Runs the members' fits in a second thread, and in the calling one whenever that would only wait."""

import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

import torch

from relflow_data.tabular.regression import load_libraries
from relflow_runtime.blend.members import Member

Stop = Callable[[], bool]


class Job:
    """One fit, done once, by the thread that gets to it first. `work` is given what says that it is wanted no more."""

    def __init__(self, work: Callable[[Stop], Member]) -> None:
        self._work, self._outcome, self._lock = work, Future[Member](), threading.Lock()
        self.dropped = False

    def attempt(self) -> None:
        """Do it, unless the other thread is at it. An error is kept for whoever asks for the result."""
        if not self.dropped and not self._lock.locked():
            self._run()

    def result(self) -> Member:
        self._run()
        return self._outcome.result()

    def _run(self) -> None:
        with self._lock:
            if not self._outcome.done():
                try:
                    self._outcome.set_result(self._work(lambda: self.dropped))
                except BaseException as error:
                    self._outcome.set_exception(error)

    @staticmethod
    def results(jobs: Mapping[str, "Job"]) -> dict[str, Member]:
        """Does those that the other thread has not begun, and then waits for the rest."""
        for job in jobs.values():
            if not job._lock.locked():
                job.result()
        return {name: job.result() for name, job in jobs.items()}


class Crew:
    """Two threads that each have half of torch's, or with one of those, just the caller. Leaving it stops all jobs.

    The halves stay fixed, since torch's sums depend on its number of threads, and LightGBM has one number for all fits.
    """

    def __init__(self) -> None:
        self._all = torch.get_num_threads()
        #: Whether there is a second thread, and how many threads a job may use.
        self.parallel, self.threads = self._all > 1, max(self._all // 2, 1)
        self._jobs, self._exits = list[Job](), ExitStack()
        self._pool = ThreadPoolExecutor(1, "relflow-members")

    def __enter__(self) -> Self:
        # scikit-learn saves and restores the warning filters, which all threads share. So every saved copy must have
        # this one, and the caller's come back last.
        self._exits.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "lbfgs failed to converge")
        return self

    def __exit__(self, *_: Any) -> None:
        with self._exits:
            for job in self._jobs:
                job.dropped = True
            self._pool.shutdown()

    def add(self, work: Callable[[Stop], Member]) -> Job:
        """The second thread does the jobs in this order."""
        if not self._jobs:
            self._share_threads()
        self._jobs.append(job := Job(work))
        if self.parallel:
            self._pool.submit(job.attempt)
        return job

    def _share_threads(self) -> None:
        from threadpoolctl import threadpool_limits

        # Two threads that import one package can find it half loaded. And only loaded libraries can be limited.
        load_libraries()
        self._exits.enter_context(threadpool_limits(self.threads, "blas"))
        if self.parallel:
            self._exits.callback(torch.set_num_threads, self._all)
            torch.set_num_threads(self._all - self.threads)
