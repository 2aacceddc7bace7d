"""A Jupyter kernel that can be stopped whatever it is doing, with all that it has started."""

import os
import queue
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

import ampcourse

MAX_GIGABYTES = 4
_SECONDS_TO_OBEY_INTERRUPT = 2.0
_MARK = "AMPCOURSE_KERNEL"


@dataclass(frozen=True)
class Failure:
    """`what` completes a sentence about the code, such as "killed the kernel"."""

    what: str
    is_exception: bool = False


class _ThisPython(KernelSpecManager):
    """The installed "python3" kernel may belong to any other environment."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        launch = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        quiet = ["--IPKernelApp.capture_fd_output=False", "--HistoryManager.enabled=False"]
        return KernelSpec(argv=[*launch, *quiet], language="python")


class Kernel:
    """Runs in `folder`, and keeps its own files in `private_folder`."""

    def __init__(self, folder: Path, private_folder: Path) -> None:
        self._mark = uuid.uuid4().hex
        self._manager = KernelManager(
            kernel_spec_manager=_ThisPython(),
            connection_file=str(private_folder / f"{self._mark}.json"),
        )
        # Unlike ports, socket files cannot be taken by a kernel that starts at the same moment.
        # Their paths are limited to about 100 bytes.
        sockets = private_folder / self._mark[:6]
        if os.name == "posix" and len(bytes(sockets)) < 95:
            self._manager.transport, self._manager.ip = "ipc", str(sockets)
        self._manager.start_kernel(
            cwd=str(folder),
            env=self._environment(private_folder),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._process = psutil.Process(getattr(self._manager.provisioner, "pid", -1))
        self._client = self._manager.blocking_client()
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        self.alive = True

    def _environment(self, private_folder: Path) -> dict[str, str]:
        search_path = [str(Path(ampcourse.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        return os.environ | {
            _MARK: self._mark,
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "IPYTHONDIR": str(private_folder),
            "MPLBACKEND": "agg",
            "PYTHONBREAKPOINT": "0",
            # The checks use CPU tensors, so that a grade does not depend on the machine.
            "CUDA_VISIBLE_DEVICES": "-1",
            # A leftover `%pip install` must not change the teacher's environment.
            "PIP_DRY_RUN": "1",
            "PIP_NO_INDEX": "1",
        }

    def execute(self, code: str, timeout: float) -> Failure | None:
        request = self._client.execute(code, silent=True, allow_stdin=False, stop_on_error=False)
        deadline = time.monotonic() + timeout
        too_slow: Failure | None = None
        while True:
            with suppress(queue.Empty):
                reply = self._client.get_shell_msg(timeout=0.05)
                if reply["parent_header"].get("msg_id") == request:
                    return too_slow or _failure_in(reply["content"])
            failure = self._fatal_condition()
            if not failure and time.monotonic() > deadline:
                failure = too_slow
                if not too_slow:
                    too_slow = Failure(f"did not finish within {timeout:g} s")
                    deadline = time.monotonic() + _SECONDS_TO_OBEY_INTERRUPT
                    self._manager.interrupt_kernel()
            if failure:
                self.close()
                return too_slow or failure

    def _fatal_condition(self) -> Failure | None:
        with suppress(psutil.Error):
            if self._manager.is_alive():
                if self._process.memory_info().rss > MAX_GIGABYTES * 2**30:
                    return Failure(f"used more than {MAX_GIGABYTES} GB of memory")
                return None
        return Failure("killed the kernel")

    def close(self) -> None:
        if not self.alive:
            return
        self.alive = False
        self._client.stop_channels()
        descendants = []
        with suppress(psutil.Error):
            descendants = self._process.children(recursive=True)
        self._manager.shutdown_kernel(now=True)
        # A process that left the kernel's family still has the mark in its environment. Look
        # again after each round, since one may have started another meanwhile.
        for _ in range(20):
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            descendants = [
                process
                for process in psutil.process_iter(["environ"])
                if (process.info["environ"] or {}).get(_MARK) == self._mark
            ]
            if not descendants:
                break
            time.sleep(0.01)


def _failure_in(content: dict[str, object]) -> Failure | None:
    if content["status"] == "ok":
        return None
    error = f"{content.get('ename')}: {content.get('evalue')}"[:300].removesuffix(": ")
    return Failure(f"raised {' '.join(error.split())}", is_exception=True)
