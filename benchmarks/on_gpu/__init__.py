"""The parts of benchmarks/gpu.py. Each has `checks(settings)`, which returns its checks by name."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from benchmarks.on_gpu.rehearsal import rehearsal

ROOT = Path(__file__).resolve().parents[2]

# It returns what did not match, or "" if all did.
Check = Callable[[], str]


@dataclass(frozen=True)
class Settings:
    is_rehearsal: bool
    figures: Path

    def device(self) -> AbstractContextManager[object]:
        """Return a context in which "cuda" is the device under test."""
        return rehearsal() if self.is_rehearsal else nullcontext()


def failure_of(*arguments: object, folder: Path = ROOT) -> str:
    """Runs Python, and returns the end of its output if it fails."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, "-X", "utf8", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": search_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=480,
    )
    return f"exit status {run.returncode}\n{run.stdout[-6000:]}" if run.returncode else ""
