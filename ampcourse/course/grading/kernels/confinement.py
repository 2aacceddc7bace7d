"""Keep a notebook's kernel from the teacher's files, from its classmates and from the network.

Bubblewrap builds the namespaces. It can only start a new program in them, and a new Python would
take seconds to import torch. So it starts `cat`, which holds them open, and a kernel that is forked
from the warm server joins them.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path

import psutil

import ampcourse
from ampcourse._install import bundled

# Where a confined kernel finds its own folder, which is the only one that it can write to
OWN_FOLDER = Path("/tmp")
# The teacher's other variables may hold passwords.
HARMLESS_VARIABLE = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|XDG_CACHE_HOME|MPLCONFIGDIR|(LC_|LD_|PYTHON).*"
)

# Never a whole prefix: a virtual environment can be made in the folder that has the class.
_PARTS_OF_A_PREFIX = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_SYSTEM_FILES = (
    *("/usr/share", "/sys/devices/system/cpu", "/etc/alternatives", "/etc/ld.so.cache"),
    *("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts", "/etc/localtime"),
)
# From Linux's sched.h, unistd.h, prctl.h and capability.h
_NAMESPACES = {"user": 0x10000000, "pid": 0x20000000, "net": 0x40000000, "ipc": 0x08000000}
_MOUNT_NAMESPACE = 0x00020000
_SYS_PIDFD_OPEN = 434
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


class ConfinementError(RuntimeError):
    """Raised when this system cannot confine a kernel."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The notebooks cannot be confined here: {cause.rstrip('.')}. With --unconfined they "
            "run with your permissions, so use that in a container or a throw-away account."
        )


class Sandbox:
    """Namespaces around `folder`. They end with all that runs in them, also if the grader dies."""

    def __init__(self, folder: Path) -> None:
        if sys.platform != "linux":
            raise ConfinementError("that needs Linux")
        if not (program := shutil.which("bwrap")):
            raise ConfinementError(
                "bubblewrap is not installed. On Debian or Ubuntu, run: sudo apt install bubblewrap"
            )
        command = [program, *(f"--unshare-{name}" for name in _NAMESPACES), "--as-pid-1"]
        command += ["--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc"]
        command += ["--bind", str(folder), str(OWN_FOLDER)]
        for path in map(str, _readable()):
            command += ["--ro-bind", path, path]
        with tempfile.TemporaryFile() as info:
            self._bubblewrap = subprocess.Popen(
                [*command, "--remount-ro", "/", "--info-fd", str(info.fileno()), "cat"],
                env={"PATH": os.defpath},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[info.fileno()],
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the grader, which stops things in order.
            )
            self._wait_for_echo()
            info.seek(0)
            self.pid: int = json.load(info)["child-pid"]

    def _wait_for_echo(self) -> None:
        """Wait until the sandbox is ready.

        `cat` answers once everything is mounted. Any other answer is bubblewrap's complaint.
        """
        assert self._bubblewrap.stdin and self._bubblewrap.stdout
        with suppress(BrokenPipeError):
            self._bubblewrap.stdin.write(b"ready\n")
        if (answer := self._bubblewrap.stdout.readline()) != b"ready\n":
            self.close()
            raise ConfinementError(answer.decode(errors="replace").strip() or "bwrap ended at once")

    def close(self) -> None:
        with self._bubblewrap, suppress(psutil.Error):  # Closes its pipes, and waits.
            if self._bubblewrap.poll() is None:
                for holder in psutil.Process(self._bubblewrap.pid).children():
                    holder.kill()


def join(sandbox_pid: int) -> None:
    """Move this process, which has no threads, into a sandbox. Only its children get new pids."""
    libc = ctypes.CDLL(None, use_errno=True)
    holder = libc.syscall(_SYS_PIDFD_OPEN, sandbox_pid, 0)  # conda's Python may lack os.pidfd_open.
    this_process = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    failed = (
        holder < 0
        or libc.setns(holder, sum(_NAMESPACES.values()) | _MOUNT_NAMESPACE)
        # Joining gives every right in there, such as that to make a mount writable.
        or libc.capset(this_process, (ctypes.c_uint32 * 6)())
        or libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    )
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.close(holder)


def require_confinement() -> None:
    """Try it out, so that a class is not stopped halfway. Call this before any thread starts."""
    with tempfile.TemporaryDirectory() as folder, closing(Sandbox(Path(folder))) as sandbox:
        try:
            subprocess.run(["true"], env={}, preexec_fn=partial(join, sandbox.pid), check=True)
        except subprocess.SubprocessError:
            raise ConfinementError(
                "a process may not join bubblewrap's namespaces, which needs Linux 5.8 or newer"
            ) from None


@cache
def _readable() -> list[Path]:
    """Return the paths that a confined kernel may read: programs and libraries.

    A checkout is not among them, since a class may lie in it.
    """
    prefixes = ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)
    wanted = [Path(prefix, part) for prefix in prefixes for part in _PARTS_OF_A_PREFIX]
    wanted += [Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info"))]
    wanted += [Path(ampcourse.__file__).parent, bundled("data"), bundled("configs")]
    wanted += map(Path, _SYSTEM_FILES)
    paths = {form for path in wanted if path.exists() for form in (path.absolute(), path.resolve())}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
