"""Spare the ranks of a forked kernel their import of torch, which takes longer than any check.

A kernel cannot fork ranks itself: it has threads, and a learner's code has run in it. So it leaves
a copy of itself behind while it is still clean, and asks that copy for each rank.
"""

import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

import numpy as np
import psutil
import torch

from ampcourse.course.grading.kernels.orphans import fork_orphan
from ampcourse.training import launch, rank_process
from ampcourse.training.shipping import working_folder

_LARGEST_REQUEST = 2**20


class ForkedRank:
    """A forked rank's process, with as much of Popen's interface as a RankPool needs."""

    def __init__(self, pid: int, stdin: IO[bytes]) -> None:
        self.stdin = stdin
        self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        with suppress(psutil.TimeoutExpired):
            return self.wait(timeout=0)
        return None

    def wait(self, timeout: float | None = None) -> int:
        return int(self._process.wait(timeout) or 0)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()


def install() -> None:
    """Make RankPool fork its ranks from a server process.

    Call this before any thread starts, in a process that adopts its orphaned descendants.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        ours.close()
        _serve(theirs)
    theirs.close()
    launch.RankPool.start_rank = staticmethod(partial(_start_rank, ours, os.getpid()))


def _start_rank(
    forker: socket.socket, kernel_pid: int, folder: Path, environment: dict[str, str]
) -> launch.RankProcess:
    if os.getpid() == kernel_pid:  # Only the kernel becomes a forked rank's parent.
        with suppress(OSError, ValueError):  # The notebook may have killed the forker.
            return _ask_for_rank(forker, folder, environment)
    return launch.start_interpreter(folder, environment)


def _ask_for_rank(forker: socket.socket, folder: Path, environment: dict[str, str]) -> ForkedRank:
    request = json.dumps([str(folder), str(working_folder()), environment]).encode()
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            socket.send_fds(forker, [request], [theirs.fileno()])
        pid = int(ours.recv(32))
        resource.prlimit(pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))
        return ForkedRank(pid, os.fdopen(ours.detach(), "wb", buffering=0))


def _serve(requests: socket.socket) -> NoReturn:
    """Fork a rank for each request.

    A request comes with the rank's stdin, on which the reply goes back.
    """
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A cell's time-out interrupts the group.
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, _LARGEST_REQUEST, maxfds=1)
            if not request:
                break
            (stdin,) = descriptors
            if (pid := fork_orphan()) == 0:  # The kernel adopts it.
                requests.close()
                _become_rank(stdin, *json.loads(request))
            with suppress(OSError):  # The kernel was interrupted. That rank ends by itself.
                os.write(stdin, str(pid).encode())
            os.close(stdin)
    finally:
        os._exit(1)


def _become_rank(stdin: int, folder: str, cwd: str, environment: dict[str, str]) -> None:
    """Differ from the other ranks, and follow the notebook, as a fresh interpreter would."""
    os.dup2(stdin, 0)
    os.close(stdin)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = environment["PYTHONPATH"].split(os.pathsep)
    torch.default_generator.seed()
    np.random.seed()
    rank_process.main(Path(folder))
