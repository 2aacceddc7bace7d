"""Start kernels' processes: forked from a warm process on Linux, and afresh elsewhere."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil
from jupyter_client.launcher import launch_kernel

import ampcourse
from ampcourse.course.grading.kernels import confinement
from ampcourse.course.verdict import SEED_VARIABLE

SECONDS_TO_START = 300
WORKING_FOLDER = "work"
# Windows has no fork, and the system libraries of macOS do not allow one.
CAN_FORK = sys.platform == "linux"


class KernelStartError(RuntimeError):
    """The fault is in the grader's environment, not in the notebook."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The grader's kernel could not start: it {what}.")


class Cancelled(BaseException):
    """Unwinds a worker thread as KeyboardInterrupt does the main one."""


class KernelProcess:
    def __init__(
        self, pid: int, popen: Any = None, sandbox: confinement.Sandbox | None = None
    ) -> None:
        self._popen, self.sandbox = popen, sandbox
        try:
            self.info = psutil.Process(pid)
        except psutil.NoSuchProcess:
            raise KernelStartError("ended at once") from None

    @property
    def is_running(self) -> bool:
        try:
            return bool(self.info.is_running() and self.info.status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False

    def interrupt(self) -> None:
        if sys.platform == "win32":
            from jupyter_client.win_interrupt import send_interrupt

            send_interrupt(self._popen.win32_interrupt_event)
        else:
            with suppress(OSError):
                os.killpg(self.info.pid, signal.SIGINT)

    def kill(self) -> None:
        """Kill it with its descendants and its process group."""
        _kill_family(self.info)
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.info.pid, signal.SIGKILL)
        if self._popen:
            self._popen.wait()
        if self.sandbox:
            self.sandbox.close()


class Launcher:
    """Starts kernels for all threads that grade. Nothing runs before the first is asked for."""

    def __init__(self, seed: int = 0, confined: bool = False) -> None:
        self._seed, self.confined = seed, confined
        self.has_worked = False  # Whether any kernel has got through a lesson's set-up.
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._server_log: IO[bytes] | None = None

    def as_seen_by_kernel(self, own_folder: Path) -> Path:
        return confinement.OWN_FOLDER if self.confined else own_folder

    def launch(
        self, arguments: list[str], own_folder: Path, environment: dict[str, str]
    ) -> KernelProcess:
        """Run ipykernel in `own_folder`/work, with `environment` on top of what all have."""
        self.raise_if_cancelled()
        environment = environment | {SEED_VARIABLE: str(self._seed)}
        folder = self.as_seen_by_kernel(own_folder) / WORKING_FOLDER
        if CAN_FORK or self.confined:
            sandbox = confinement.Sandbox(own_folder) if self.confined else None
            request = {"arguments": arguments, "folder": str(folder), "environment": environment}
            try:
                with self._lock:
                    pid = self._fork(json.dumps(request | {"sandbox": sandbox and sandbox.pid}))
                return KernelProcess(pid, sandbox=sandbox)
            except BaseException:
                if sandbox:
                    sandbox.close()
                raise
        popen = launch_kernel(
            [sys.executable, "-m", "ipykernel_launcher", *arguments],
            cwd=str(folder),
            env=_common_environment(confined=False) | environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        return KernelProcess(popen.pid, popen)

    def _fork(self, request: str) -> int:
        self.raise_if_cancelled()
        if not self._server or self._server.poll() is not None:
            self._start_server()
        server, log = self._server, self._server_log
        assert server and server.stdin and server.stdout and log
        with suppress(BrokenPipeError):  # A server that has ended is reported below.
            server.stdin.write(f"{request}\n".encode())
        deadline = time.monotonic() + SECONDS_TO_START
        while not select.select([server.stdout], [], [], 0.05)[0]:
            self.raise_if_cancelled()
            if time.monotonic() > deadline:
                self.close()
                raise KernelStartError(f"was not ready within {SECONDS_TO_START} s")
        if reply := server.stdout.read(32):
            return int(reply)
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise KernelStartError(f"ended with {last_line.rstrip('.') or f'status {server.wait()}'}")

    def _start_server(self) -> None:
        self.close()
        self._server_log = tempfile.TemporaryFile()  # noqa: SIM115
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "ampcourse.course.grading.kernels.fork_server"],
            env=_common_environment(self.confined),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._server_log,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the grader, which stops things in order.
        )

    def cancel(self) -> None:
        """Make every thread that waits for a kernel raise Cancelled."""
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            with server:  # Closes its pipes, and waits.
                if server.poll() is None:
                    _kill_family(psutil.Process(server.pid))
        if self._server_log:
            self._server_log.close()


def _kill_family(parent: psutil.Process) -> None:
    family = [parent]
    with suppress(psutil.Error):
        family = [*parent.children(recursive=True), parent]
    for process in family:
        with suppress(psutil.Error):
            process.kill()


def _common_environment(confined: bool) -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search_path = [Path(__file__).with_name("without_pip"), Path(ampcourse.__file__).parents[1]]
    search_path += map(Path, filter(None, inherited))
    passed_on = {
        name: value
        for name, value in os.environ.items()
        if not confined or confinement.HARMLESS_VARIABLE.fullmatch(name)
    }
    return passed_on | {
        "PYTHONPATH": os.pathsep.join(str(folder.resolve()) for folder in search_path),
        "MPLBACKEND": "agg",
        "PYTHONBREAKPOINT": "0",
        "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # Its warning would hide a real error in the log.
        # CPU tensors and one thread, so that a grade depends neither on the machine nor on how
        # many kernels run beside this one.
        "CUDA_VISIBLE_DEVICES": "-1",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "CONDA_DRY_RUN": "1",  # Like pip, it must not change the teacher's environment.
    }
