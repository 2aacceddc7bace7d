"""Checkpoint files. docs/runner.md describes their format."""

import io
import os
import random
import shutil
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from ampcourse._files import replacing
from ampcourse.training import ranks

FORMAT = 1
# The other keys are only in the _full files.
_LIGHT_KEYS = (
    "format_version",
    "stage",
    "epoch",
    "valid_metrics",
    "model_state_dict",
    "precision_plan",
)
_SAFE_TYPES = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.Size,
    torch.dtype,
    torch.device,
)


class CheckpointError(OSError):
    """A checkpoint could not be read, used or written. No file has been harmed.

    Example:
        >>> runner = ampcourse.SupervisedRunner(model)
        >>> try:
        ...     runner.predict_loader(loader=[], resume="missing.pth")
        ... except ampcourse.CheckpointError as error:
        ...     print(error)
    """


class CheckpointWriteError(CheckpointError):
    """Raised when a checkpoint cannot be written, through a fault of the disk."""


@contextmanager
def own_logdir(logdir: Path | None) -> Iterator[None]:
    """Keep other runs out of it. The system frees the lock, however this process ends."""

    def lock() -> None:
        if logdir is None:
            return
        logdir.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(logdir.resolve() / ".lock", timeout=0, is_singleton=True))
        except Timeout:
            raise CheckpointError(
                f"Another run is writing to {logdir}. Wait for it, or choose another logdir."
            ) from None

    with ExitStack() as held:
        ranks.on_first_rank(lock)
        yield


def write_checkpoints(folder: Path, state: dict[str, Any], is_best: bool) -> None:
    """Write an epoch's checkpoint files.

    last_full.pth goes last: whenever a run dies, all else is at least as new as that file.
    """
    full = _loadable({"format_version": FORMAT, **state}, "checkpoint")
    light = {key: full[key] for key in _LIGHT_KEYS}
    for suffix, content in (("", light), ("_full", full)):
        # Through memory, because torch.save turns a full disk into an unreadable error.
        data = io.BytesIO()
        torch.save(content, data)
        for name in ("best", "last") if is_best else ("last",):
            path = folder / f"{name}{suffix}.pth"
            try:
                with replacing(path) as file:
                    file.write(data.getbuffer())
            except OSError as error:
                raise CheckpointWriteError(
                    f"Could not write {path}: {error.strerror}. The earlier checkpoints are "
                    "intact. "
                    f"Make room, and resume from {folder / 'last_full.pth'} if there is one."
                ) from error


def read_checkpoint(path: Path, full: bool = True) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(
            f"There is no checkpoint file {path}. Name one such as "
            "LOGDIR/checkpoints/last_full.pth. "
            "A run that stopped within its first epoch has none: start it again without resume."
        )
    try:
        # torch.load does not look at the checksums, so it would accept flipped bits.
        with zipfile.ZipFile(path) as archive:
            if entry := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {entry}")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        others = sorted(str(other) for other in path.parent.glob("*_full.pth") if other != path)
        raise CheckpointError(
            f"{path} is damaged, or is not a checkpoint ({str(error).partition(chr(10))[0][:120]})."
            + (f" Try {' or '.join(others)}." if others else "")
        ) from error
    version = state.get("format_version") if isinstance(state, dict) else None
    if not isinstance(version, int):
        raise CheckpointError(
            f"{path} was not written by ampcourse's runner. To start from its weights, load them "
            "into the model yourself."
        )
    if version > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, and this ampcourse reads up to {FORMAT}. Upgrade "
            "ampcourse."
        )
    if full and "optimizer_state_dict" not in state:
        raise CheckpointError(f"{path} has only the model. Resume from {path.stem}_full.pth.")
    return state


def keep_earlier_run(logdir: Path) -> Path | None:
    """Keep an earlier run's files under earlier/, before a new run replaces them."""
    files = [*logdir.glob("checkpoints/*.pth"), *logdir.glob("metrics.csv")]
    if not files:
        return None
    folder = logdir / "earlier" / f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
    folder.mkdir(parents=True)
    for path in files:
        try:
            os.link(path, folder / path.name)
        except OSError:
            shutil.copyfile(path, folder / path.name)
    return folder


def _loadable(value: Any, where: str) -> Any:
    """Convert a value to what torch.load accepts with weights_only=True.

    Schedulers, for example, often hold NumPy numbers.
    """
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor) or type(value) in _SAFE_TYPES:
        return value
    if isinstance(value, Mapping):
        kind: Any = type(value) if type(value) in (OrderedDict, Counter) else dict
        plain = kind(
            {_loadable(k, where): _loadable(v, f"{where}[{k!r}]") for k, v in value.items()}
        )
        if kind is OrderedDict:
            vars(plain).update(vars(value))  # A model's state dict has its layers' versions there.
        return plain
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(_loadable(item, where) for item in value)
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which could not be loaded with weights_only=True. "
        "Keep only tensors, numbers, strings and their containers in state dicts."
    )


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def random_state(loaders: Iterable[Any], device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "loaders": [generator.get_state() for generator in _generators(loaders)],
    }


def set_random_state(state: dict[str, Any], loaders: Iterable[Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    for generator, saved in zip(_generators(loaders), state["loaders"], strict=False):
        generator.set_state(saved)


def _generators(loaders: Iterable[Any]) -> list[torch.Generator]:
    owners = []
    for loader in loaders:
        batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        owners += [loader, getattr(loader, "sampler", None), batched]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]
