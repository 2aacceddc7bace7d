"""The pictures of layers in the doctor's report and in an audit."""

import math
from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ampcourse.plots.canvas import BLUE, LINE_COLOURS, ORANGE, RED, new_figure

_MOST_ROWS, _LONGEST_LABEL = 24, 42

Rows = Mapping[str, tuple[float, float, float]]


def layer_ranges(panels: Mapping[str, Rows], dtype: torch.dtype, marked: Sequence[str]) -> Figure:
    """Draw each row's low, median and high magnitude against the range of `dtype`."""
    info, name = torch.finfo(dtype), str(dtype).removeprefix("torch.")
    vanishes = info.smallest_normal * info.eps / 2
    shown = {title: _chosen(rows, marked) for title, rows in panels.items()}
    values = [value for rows in shown.values() for row in rows.values() for value in row]
    if dtype == torch.float16:  # Those of bf16 are so far out that the layers would be dots.
        values += [vanishes, info.max]
    left, right = min(values) / 30, max(values) * 30
    heights = [len(rows) + 1 for rows in shown.values()]
    figure, axes_list = new_figure(1.3 + 0.26 * sum(heights) + 0.3 * len(shown), rows=len(shown))
    axes_list[0].get_gridspec().set_height_ratios(heights)  # type: ignore[union-attr]
    for axes, (title, rows) in zip(axes_list, shown.items(), strict=True):
        for low, high, colour in (
            (left, vanishes, RED),
            (max(left, vanishes), info.smallest_normal, ORANGE),
            (info.max, right, RED),
        ):
            if low < high:
                axes.axvspan(low, high, color=colour, alpha=0.18, lw=0)
        for place, (label, (low, median, high)) in enumerate(rows.items()):
            colour = RED if _is_marked(label, marked) else BLUE
            axes.plot([low, high], [place, place], color=colour, lw=5, solid_capstyle="butt")
            axes.plot(median, place, "o", color="white", mec=colour, ms=6)
        axes.set_yticks(range(len(rows)), list(map(_shortened, rows)), size=8, parse_math=False)
        axes.set(xscale="log", xlim=(left, right), ylim=(len(rows) - 0.4, -0.6))
        hidden = len(panels[title]) - len(rows)
        axes.set_title(title + f" ({hidden} milder left out)" * bool(hidden), loc="left", size=10)
    axes_list[-1].set_xlabel("magnitude in float32: 1st percentile, median and maximum")
    legend = [
        Patch(color=RED, alpha=0.18, label=f"zero or inf in {name}"),
        Patch(color=ORANGE, alpha=0.18, label="subnormal"),
    ]
    if dtype == torch.float16:
        figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    else:
        figure.suptitle(f"{name} reaches from {vanishes:.0e} to {info.max:.0e}", size=10)
    return figure


def _shortened(label: str) -> str:
    """Cut a long label down to its end, which says most, as in `q_proj.lora_A.default`."""
    label = label.removesuffix(".weight") or "(model)"
    return label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"


def _is_marked(label: str, marked: Sequence[str]) -> bool:
    owners = {label, label.partition(":")[0], label.rpartition(".")[0]}
    layers = {name.removesuffix(".weight").removesuffix(".bias") for name in marked}
    return ":" in label or bool(owners & {*marked, *layers} - {""})


def _chosen(rows: Rows, marked: Sequence[str]) -> Rows:
    """The marked ones, and those farthest from 1, in the model's order."""

    def urgency(label: str) -> tuple[bool, float]:
        _, median, high = rows[label]
        return _is_marked(label, marked), max(math.log(high), -math.log(median))

    kept = set(sorted(rows, key=urgency)[-_MOST_ROWS:])
    return {label: row for label, row in rows.items() if label in kept}


def layer_audit(
    headrooms: Mapping[str, float],
    errors: Mapping[str, Sequence[float]],
    format: str,
    margin: float,
) -> Figure:
    """Draw one format's headroom and each format's error, layer by layer."""
    figure, (top, bottom) = new_figure(5, rows=2)
    room = list(headrooms.values())
    top.scatter(range(len(room)), room, 14, [RED if each < margin else BLUE for each in room])
    top.set(yscale="log", ylabel=f"headroom in {format}")
    if format == "fp16":  # The others are 30 powers of ten from overflow.
        top.axhline(1, color=RED, label="overflow")
        top.axhline(margin, color=ORANGE, ls="--", label="margin")
        top.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if headrooms:
        least = min(headrooms, key=headrooms.__getitem__)
        top.set_title(f"Least headroom: {_shortened(least)}", loc="left", size=10, parse_math=False)
    for (name, values), colour in zip(errors.items(), LINE_COLOURS, strict=False):
        shown = [100 * value if 0 < value < math.inf else math.nan for value in values]
        bottom.plot(shown, ".-", color=colour, lw=0.8, ms=4, label=name)
    bottom.set(yscale="log", ylabel="error of the output, %", xlabel="layer, in the order of use")
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    bottom.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
