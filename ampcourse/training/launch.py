"""Run a function on several ranks of this machine, from a script or a notebook.

The ranks are fresh interpreters: fork is unsafe beside threads and missing on Windows, and
multiprocessing's spawn cannot find a function that a notebook defined. cloudpickle can send one.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar

import cloudpickle

from ampcourse.emulation.switch import emulated_gpu, is_emulating
from ampcourse.training.shipping import pack, search_path, working_folder

T = TypeVar("T")

_SECONDS_TO_START = 300
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)


class RankError(RuntimeError):
    """A rank raised, died or hung. `rank` is the first that did, and all ranks have been stopped.

    `results` and `tracebacks` have what each rank returned or raised until then, by rank.

    Args:
        message: The sentence for a person.
        rank: The first rank that failed.
        outcomes: What each rank had sent by then.

    Example:
        >>> try:
        ...     ampcourse.run_on_ranks(lambda: 1 / 0)
        ... except ampcourse.RankError as error:
        ...     print(error.tracebacks[error.rank])
    """

    def __init__(self, message: str, rank: int, outcomes: dict[int, dict[str, Any]]) -> None:
        super().__init__(message)
        self.rank = rank
        self.results = {r: o["result"] for r, o in outcomes.items() if "result" in o}
        self.tracebacks = {r: o["traceback"] for r, o in outcomes.items() if "traceback" in o}
        self.error: BaseException | None = outcomes.get(rank, {}).get("error")


class RankTimeoutError(RankError, TimeoutError):
    """Raised when the ranks run out of time. The message shows where each was waiting."""


class RankStartError(RankError):
    """The ranks did not get as far as the function, so the fault is not in it."""


def run_on_ranks(
    fn: Callable[..., T], *args: Any, world_size: int = 2, timeout: float | None = 60
) -> list[T]:
    """Call `fn(*args)` in `world_size` processes, and return their results in the order of rank.

    In each, torch.distributed is initialised, and `emulate_gpu` is on if it is on here. `timeout`
    is in seconds and does not count starting the processes. Failures raise RankError.

    Args:
        fn: Any function, also one from a notebook.
        args: Its arguments.
        world_size: The number of ranks.
        timeout: Seconds, or None for no limit.

    Example:
        >>> assert ampcourse.run_on_ranks(lambda: torch.distributed.get_rank()) == [0, 1]
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size is {world_size!r}. Use a whole number, 1 or more.")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is {timeout!r}. Use a positive number of seconds, or None.")
    with RankPool(world_size) as pool:
        return pool.run(fn, *args, timeout=timeout)


class RankProcess(Protocol):
    @property
    def stdin(self) -> IO[bytes] | None: ...
    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def kill(self) -> None: ...


def start_interpreter(folder: Path, environment: dict[str, str]) -> RankProcess:
    command = [sys.executable, "-P", "-m", "ampcourse.training.rank_process", str(folder)]
    return subprocess.Popen(
        command, cwd=working_folder(), env=environment, stdin=subprocess.PIPE, bufsize=0
    )


class RankPool:
    """Ranks that stay up for several calls, since starting them takes seconds."""

    # The grader has a quicker way.
    start_rank: Callable[[Path, dict[str, str]], RankProcess] = staticmethod(start_interpreter)

    def __init__(self, world_size: int) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="ranks", ignore_cleanup_errors=True)
        self._folder, self._jobs = Path(self._directory.name), 0
        self._processes: list[RankProcess] = []
        try:
            for rank in range(world_size):
                self._processes.append(self._start(rank, world_size))
        except BaseException:
            self.close()
            raise

    def _start(self, rank: int, world_size: int) -> RankProcess:
        defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // world_size))}
        place = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": world_size,
            "LOCAL_WORLD_SIZE": world_size,
        }
        environment = defaults | dict(os.environ) | {key: str(n) for key, n in place.items()}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, search_path()))
        if _LOOPBACK:
            environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
        try:
            return self.start_rank(self._folder, environment)
        except OSError as error:
            raise RankStartError(f"The ranks could not start. {error}", rank, {}) from error

    @property
    def is_open(self) -> bool:
        return bool(self._processes) and all(p.poll() is None for p in self._processes)

    def run(self, fn: Callable[..., T], *args: Any, timeout: float | None) -> list[T]:
        """Call `fn(*args)` on each rank, and return the results.

        A failure closes the pool, since the other ranks may be stuck in a collective.
        """
        job = pack((fn, args))
        self._jobs += 1
        (self._folder / f"{self._jobs}.job").write_bytes(job)
        try:
            self._wait_until_ready()
            for process in self._processes:
                with suppress(OSError):  # A rank that has died is reported below.
                    emulation = emulated_gpu() or ("on" if is_emulating() else "off")
                    line = f"{self._jobs} {emulation} {timeout or 0}\n"
                    process.stdin.write(line.encode())  # type: ignore[union-attr]
            outcomes = self._wait_for(str(self._jobs), timeout or math.inf)
        except BaseException:
            self.close()
            raise
        return [outcomes[rank]["result"] for rank in range(len(self._processes))]

    def _wait_until_ready(self) -> None:
        try:
            self._wait_for("ready", _SECONDS_TO_START)
        except RankError as failure:
            rank = failure.rank
            if isinstance(failure, RankTimeoutError):
                cause = f"Rank {rank} was not connected within {_SECONDS_TO_START} s."
            else:
                cause = failure.tracebacks.get(rank, str(failure)).strip().splitlines()[-1]
            raise RankStartError(f"The ranks could not start. {cause}", rank, {}) from failure

    def _wait_for(self, name: str, timeout: float) -> dict[int, dict[str, Any]]:
        # The half second lets the ranks write down where they are stuck.
        deadline, outcomes = time.monotonic() + timeout + 0.5, {}
        while True:
            # A rank writes its outcome before it exits, so look in the opposite order.
            statuses = enumerate(process.poll() for process in self._processes)
            exited = {rank: status for rank, status in statuses if status is not None}
            for rank in range(len(self._processes)):
                if rank not in outcomes and (path := self._folder / f"{name}.{rank}").exists():
                    outcomes[rank] = cloudpickle.loads(path.read_bytes())
            if dead := sorted(exited.keys() - outcomes.keys()):
                status = exited[dead[0]]
                how = (
                    f"was killed by signal {-status}"
                    if status < 0
                    else f"exited with status {status}"
                )
                raise RankError(f"Rank {dead[0]} {how} before it finished.", dead[0], outcomes)
            # The others fail too once it is gone, but theirs is only the echo.
            if failed := sorted((o["time"], r) for r, o in outcomes.items() if "traceback" in o):
                when, rank = failed[0]
                if time.time() - when > 0.3 or len(outcomes) == len(self._processes):
                    message = f"Rank {rank} failed:\n{outcomes[rank]['traceback']}"
                    raise RankError(message, rank, outcomes)
            elif len(outcomes) == len(self._processes):
                return outcomes
            elif time.monotonic() > deadline:
                raise self._timed_out(timeout, outcomes)
            time.sleep(0.005)

    def _timed_out(self, timeout: float, outcomes: dict[int, dict[str, Any]]) -> RankTimeoutError:
        stuck = [rank for rank in range(len(self._processes)) if rank not in outcomes]
        lines = [
            f"The ranks did not finish within {timeout:g} s. If one is waiting for the others, "
            "they have not all made the same collective calls in the same order."
        ]
        for rank in range(len(self._processes)):
            stack = self._folder / f"stack.{rank}"
            where = stack.read_text(encoding="utf-8") if stack.exists() else "an unknown place\n"
            lines.append(
                f"Rank {rank} is at:\n{where}" if rank in stuck else f"Rank {rank} has finished."
            )
        return RankTimeoutError("\n".join(lines), stuck[0], outcomes)

    def close(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
            if process.stdin:
                process.stdin.close()
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
