"""A Jupyter kernel that can be stopped whatever it is doing, with all that it has started."""

import json
import os
import queue
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.blocking.client import BlockingKernelClient

from ampcourse.course.grading.kernels.launching import SECONDS_TO_START, KernelStartError, Launcher

MAX_GIGABYTES = 4
_SECONDS_TO_OBEY_INTERRUPT = 2.0
# A cell that crowds the machine with processes of its own must not gain time without end.
_LONGEST_STRETCH = 5
_MARK = "AMPCOURSE_KERNEL"


@dataclass(frozen=True)
class Failure:
    """What went wrong with a piece of code.

    `what` completes a sentence about the code, such as "killed the kernel".
    """

    what: str
    is_exception: bool = False


class Kernel:
    """Keeps all its files in `own_folder`, and runs in the working folder inside that."""

    def __init__(self, launcher: Launcher, own_folder: Path) -> None:
        self._launcher, self._mark = launcher, uuid.uuid4().hex
        self._client: BlockingKernelClient | None = None
        inside = launcher.as_seen_by_kernel(own_folder)
        # The kernel chooses its ports and writes this file, so two cannot choose the same.
        connection_file = own_folder / "connection.json"
        arguments = [
            f"--IPKernelApp.connection_file={inside / connection_file.name}",
            "--IPKernelApp.capture_fd_output=False",
            "--HistoryManager.enabled=False",
        ]
        # Socket files keep other users out. Their paths are limited to about 100 bytes.
        sockets = inside / "zmq"
        if os.name == "posix" and len(bytes(sockets)) < 95:
            arguments += ["--transport=ipc", f"--ip={sockets}"]
        variables = ["IPYTHONDIR", "TMPDIR", "TEMP", "TMP", *["HOME"] * launcher.confined]
        environment = dict.fromkeys(variables, str(inside)) | {_MARK: self._mark}
        self._process = launcher.launch(arguments, own_folder, environment)
        self.alive, self._measured = True, self._process.info
        try:
            self._connect(connection_file)
        except BaseException:
            self.close()
            raise

    def _connect(self, connection_file: Path) -> None:
        deadline, connection = time.monotonic() + SECONDS_TO_START, None
        while not connection:
            self._launcher.raise_if_cancelled()
            if not self._process.is_running:
                raise KernelStartError("ended at once")
            if time.monotonic() > deadline:
                raise KernelStartError(f"was not ready within {SECONDS_TO_START} s")
            time.sleep(0.01)
            with suppress(OSError, ValueError):  # Not written yet, or only in part.
                connection = json.loads(connection_file.read_bytes())
        if sandbox := self._process.sandbox:
            connection["ip"] = f"/proc/{sandbox.pid}/root{connection['ip']}"
        self._client = BlockingKernelClient()
        self._client.load_connection_info(connection)
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)

    def measure_memory_of(self, pid: int) -> None:
        """Measure the memory of this process in place of the one that we started.

        In a virtual environment on Windows, what we started is only a launcher of the kernel.
        """
        if not self._process.sandbox:  # In there, processes have numbers of their own.
            self._measured = psutil.Process(pid)

    def execute(self, code: str, timeout: float) -> Failure | None:
        reply = self._reply_to(code, timeout)
        return reply if isinstance(reply, Failure) else None

    def answer_to(self, code: str, timeout: float) -> Any:
        """What the agent answers to this call of it, or a Failure."""
        reply = self._reply_to(code, timeout)
        if isinstance(reply, Failure):
            return reply
        answers = (part["answer"] for part in reply["payload"] if part["source"] == "ampcourse")
        return next(answers, Failure("broke the kernel"))

    def _reply_to(self, code: str, timeout: float) -> Failure | dict[str, Any]:
        assert self._client
        request = self._client.execute(code, silent=True, allow_stdin=False, stop_on_error=False)
        started, waited_before = time.monotonic(), self._seconds_without_a_core()
        too_slow: Failure | None = None
        while True:
            self._launcher.raise_if_cancelled()
            with suppress(queue.Empty):
                reply = self._client.shell_channel.get_msg(timeout=0.05)
                if reply["parent_header"].get("msg_id") == request:
                    return too_slow or _failure_in(reply["content"]) or reply["content"]
            elapsed = time.monotonic() - started
            waited = max(0.0, self._seconds_without_a_core() - waited_before)
            used = max(elapsed - waited, elapsed / _LONGEST_STRETCH)
            failure = self._fatal_condition()
            if not failure and used > timeout + _SECONDS_TO_OBEY_INTERRUPT:
                failure = too_slow
            if not failure and not too_slow and used > timeout:
                too_slow = Failure(f"did not finish within {timeout:g} s")
                self._process.interrupt()
            if failure:
                self.close()
                return too_slow or failure

    def _seconds_without_a_core(self) -> float:
        """Time that went to other programs, or to other notebooks. Only Linux tells."""
        try:
            statistics = Path(f"/proc/{self._process.info.pid}/schedstat").read_bytes()
            return int(statistics.split()[1]) / 1e9
        except (OSError, IndexError, ValueError):
            return 0.0

    def _fatal_condition(self) -> Failure | None:
        with suppress(psutil.Error):
            if self._process.is_running:
                if self._measured.memory_info().rss > MAX_GIGABYTES * 2**30:
                    return Failure(f"used more than {MAX_GIGABYTES} GB of memory")
                return None
        return Failure("killed the kernel")

    def close(self) -> None:
        if not self.alive:
            return
        self.alive = False
        self._process.kill()
        # A process that left the kernel's family still has the mark in its environment. Look
        # again after each round, since one may have started another meanwhile.
        for _ in range(20):
            marked = [pid for pid in psutil.pids() if self._kill_if_marked(pid)]
            if not marked and not self._process.is_running:
                break
            time.sleep(0.01)
        if self._client:
            # Without lingering: a request that the kernel never took would hold this up.
            self._client.context.destroy(linger=0)

    def _kill_if_marked(self, pid: int) -> bool:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.environ().get(_MARK) == self._mark:
                process.kill()
                return True
        return False


def _failure_in(content: dict[str, object]) -> Failure | None:
    if content["status"] == "ok":
        return None
    error = f"{content.get('ename')}: {content.get('evalue')}"[:300].removesuffix(": ")
    return Failure(f"raised {' '.join(error.split())}", is_exception=True)
