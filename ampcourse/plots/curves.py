"""Pictures of one quantity against another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ampcourse.plots.canvas import (
    BLUE,
    LINE_COLOURS,
    LINE_STYLES,
    ORANGE,
    RED,
    new_figure,
    spelled,
)


def loss_curves(
    runs: Mapping[str, Sequence[float]],
    title: str = "",
    *,
    smooth: int = 1,
    log: bool = False,
    xlabel: str = "step",
    ylabel: str = "loss",
) -> Figure:
    """Draw one curve for each run, the baseline first, and mark inf and NaN with crosses.

    Each point is the mean of the last `smooth` values.

    Args:
        runs: The losses of each run, by its name.
        title: The heading.
        smooth: A number of steps.
        log: Whether the losses' axis is logarithmic.
        xlabel: The name of the horizontal axis.
        ylabel: That of the vertical one.

    Example:
        >>> ampcourse.plots.loss_curves({"fp32": [2.3, 1.5, 1.1], "fp16": [2.3, 1.6, 1.2]})
    """
    figure, (axes,) = new_figure(3.4, title)
    for index, (label, run) in enumerate(runs.items()):
        colour, style = LINE_COLOURS[index % 5], LINE_STYLES[index % 5]
        values = np.array([float(value) for value in run])
        steps = np.arange(1, len(values) + 1)
        averaged = [values[max(0, step - smooth) : step].mean() for step in steps]
        bad_steps = steps[~np.isfinite(values)]
        # The baseline is wide and pale, so that it shows under a curve that follows it.
        emphasis: dict[str, Any] = {"lw": 4, "alpha": 0.4} if index == 0 and len(runs) > 1 else {}
        # A line through one point would be invisible.
        is_drawn = np.pad(np.isfinite(averaged), 1)
        alone = is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]
        dots: dict[str, Any] = {"marker": "o", "markevery": list(alone)} if alone.any() else {}
        axes.plot(steps, averaged, style, color=colour, label=label, **dots, **emphasis)
        if len(bad_steps):
            first_bad = spelled(values[bad_steps[0] - 1])
            shown = bad_steps[:: max(1, len(bad_steps) // 50)]
            axes.plot(
                shown,
                np.full(len(shown), 0.98),
                "x",
                color=colour,
                transform=axes.get_xaxis_transform(),
                label=f"{label} is {first_bad}, first at {xlabel} {bad_steps[0]}",
            )
    ylabel += f" (mean of {smooth} {xlabel}s)" if smooth > 1 else ""
    axes.set(xlabel=xlabel, ylabel=ylabel, yscale="log" if log else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.margins(y=0.12)
    if not any(math.isfinite(value) for run in runs.values() for value in run):
        axes.set(yscale="linear", yticks=[])  # There is no height to read off.
        axes.text(0.5, 0.5, "No value is finite.", ha="center", transform=axes.transAxes)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def training_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    """Draw a runner's `history`: a panel for the loss, the accuracy and the loss scale.

    Args:
        history: The metrics of each epoch.

    Example:
        >>> runner = ampcourse.SupervisedRunner(model)
        >>> criterion, loaders = torch.nn.CrossEntropyLoss(), {"train": [(images, labels)]}
        >>> runner.train(criterion=criterion, optimizer=optimizer, loaders=loaders, num_epochs=2)
        >>> ampcourse.plots.training_curves(runner.history)
    """
    names = list(dict.fromkeys(name for row in history for name in row))
    kinds = [k for k in ("loss", "accuracy", "loss_scale") if any(n.endswith(k) for n in names)]
    figure, panels = new_figure(0.6 + 2 * len(kinds), rows=len(kinds))
    for axes, kind in zip(panels, kinds, strict=True):
        for index, name in enumerate(n for n in names if n.endswith(kind)):
            values = [row.get(name, math.nan) for row in history]
            axes.plot(
                range(1, len(values) + 1), values, ".-", color=LINE_COLOURS[index % 5], label=name
            )
        axes.set_ylabel(kind.replace("_", " "))
        if kind == "loss_scale":
            axes.set_yscale("log", base=2)
        else:
            axes.legend(frameon=False)
    panels[-1].set_xlabel("epoch")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def scale_curve(scales: Sequence[float], title: str = "") -> Figure:
    """Draw the loss scale that each step used. A step after which it fell was skipped.

    Args:
        scales: The scale of each step.
        title: The heading.

    Example:
        >>> ampcourse.plots.scale_curve([1024, 512, 512, 1024])
    """
    figure, (axes,) = new_figure(3, title)
    values, steps = np.array(scales, dtype=float), np.arange(1, len(scales) + 1)
    axes.step(steps, values, where="post", color=BLUE, label="loss scale")
    skipped = np.flatnonzero(values[1:] < values[:-1])
    axes.plot(steps[skipped], values[skipped], "x", color=RED, label="inf or NaN: step skipped")
    axes.set_yscale("log", base=2)
    axes.set(xlabel="step", ylabel="loss scale")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def lines(
    curves: Mapping[str, Mapping[float, float]],
    title: str = "",
    *,
    xlabel: str = "",
    ylabel: str = "",
    logx: bool = False,
    logy: bool = False,
    marks: Mapping[str, tuple[float, float]] | None = None,
) -> Figure:
    """Draw a line for each {x: y}. One with at most 20 points also gets a dot at each.

    Args:
        curves: The points of each line, by its name.
        title: The heading.
        xlabel: The name of the horizontal axis.
        ylabel: That of the vertical one.
        logx: Whether the horizontal axis is logarithmic.
        logy: Whether the vertical one is.
        marks: Single points (x, y), each with its name written beside it.

    Example:
        >>> ampcourse.plots.lines({"squares": {1: 1, 2: 4, 3: 9}})
    """
    figure, (axes,) = new_figure(3.6, title)
    for index, (label, points) in enumerate(curves.items()):
        axes.plot(
            [float(x) for x in points],
            [float(y) for y in points.values()],
            LINE_STYLES[index % 5],
            color=LINE_COLOURS[index % 5],
            marker="o" if len(points) <= 20 else "",
            markersize=4,
            label=label,
        )
    for name, point in (marks or {}).items():
        axes.plot(*point, "D", color=ORANGE, mec="black")
        backing = {"fc": "white", "lw": 0, "pad": 1, "alpha": 0.8}
        axes.annotate(name, point, (8, -12), textcoords="offset points", size=9, bbox=backing)
    axes.set(xlabel=xlabel, xscale="log" if logx else "linear")
    axes.set(ylabel=ylabel, yscale="log" if logy else "linear")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
