"""What a run leaves for people: a line for each epoch, a metrics file, curves, TensorBoard logs."""

import csv
import io
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ampcourse._files import replacing

Row = dict[str, Any]
_NOT_METRICS = ("stage", "epoch")


def epoch_line(row: Row, num_epochs: int) -> str:
    stage = "" if row["stage"] == "train" else f"{row['stage']}, "
    metrics = (f"{name} {value:.5g}" for name, value in row.items() if name not in _NOT_METRICS)
    return f"{stage}epoch {row['epoch']}/{num_epochs}: {', '.join(metrics)}"


def write_logs(logdir: Path, history: list[Row]) -> None:
    """Write the logs, and only warn if a program holds a file open, as happens on Windows."""
    try:
        _write_logs(logdir, history)
    except PermissionError as error:
        logging.getLogger("ampcourse").warning(
            "Could not write %s: %s. Is it open in another program? It is written again after "
            "each epoch, and last_full.pth has the whole history.",
            *(error.filename, error.strerror),
        )


def _write_logs(logdir: Path, history: list[Row]) -> None:
    """Write the log files whole each time, so that a resumed run has no epoch twice."""
    table = io.StringIO()
    writer = csv.DictWriter(table, list(dict.fromkeys(name for row in history for name in row)))
    writer.writeheader()
    writer.writerows(history)
    with replacing(logdir / "metrics.csv") as file:
        file.write(table.getvalue().encode())
    if find_spec("matplotlib"):
        from ampcourse import plots

        with replacing(logdir / "curves.png") as file:
            plots.training_curves(history).savefig(file, format="png")


class TensorBoard:
    """Writes metrics for TensorBoard, if that is installed and there is a `logdir`."""

    def __init__(self, logdir: Path | None, history: list[Row]) -> None:
        self._writer = None
        if logdir and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # This hides whatever an earlier run logged, which is then written again as far as it
            # counts.
            self._writer = SummaryWriter(logdir / "tensorboard", purge_step=0)
            for step, row in enumerate(history, start=1):
                self.add(step, row)

    def add(self, step: int, row: Row) -> None:
        if self._writer:
            for name in row.keys() - set(_NOT_METRICS):
                self._writer.add_scalar(name, row[name], step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
