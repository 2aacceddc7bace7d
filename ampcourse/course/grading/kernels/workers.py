"""Threads that each attend to one kernel at a time, and that stop promptly."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Self, TypeVar

import psutil

from ampcourse.course.grading.kernels.launching import Launcher

T = TypeVar("T")
R = TypeVar("R")

_BYTES_FOR_A_JOB = 2**30


def default_jobs() -> int:
    """Returns one job for each core that we may use, as far as the free memory goes."""
    this = psutil.Process()
    cores = len(this.cpu_affinity()) if hasattr(this, "cpu_affinity") else psutil.cpu_count()
    return max(1, min(cores or 1, psutil.virtual_memory().available // _BYTES_FOR_A_JOB))


class Workers:
    """The threads that grade, with their launcher of kernels.

    Leaving the `with` block, by Ctrl-C too, ends every process that the work has started.
    """

    def __init__(self, jobs: int | None = None, seed: int = 0, confined: bool = False) -> None:
        self.launcher = Launcher(seed, confined)
        self._threads = ThreadPoolExecutor(jobs or default_jobs(), thread_name_prefix="grader")

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield the results in the order of the items."""
        futures = [self._threads.submit(work, item) for item in items][::-1]
        while futures:
            # On Windows, Ctrl-C does not end a wait that has no time limit.
            if wait(futures[-1:], timeout=0.2).done:
                yield futures.pop().result()

    def as_they_finish(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        running = {self._threads.submit(work, item) for item in items}
        while running:
            done, running = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.launcher.cancel()
        try:
            self._threads.shutdown(cancel_futures=True)
        finally:
            self.launcher.close()
