"""Pictures of float formats, tensors and training runs.

Each function returns a matplotlib figure and touches none of pyplot's state. A notebook shows the
figure when the call ends a cell; elsewhere, use its `savefig`.
"""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ampcourse._install import require_extra
from ampcourse.numerics.formats import FloatFormat, FormatLike, float_format
from ampcourse.numerics.ranges import flatten, range_stats
from ampcourse.numerics.rounding import round_to, spacing

require_extra("course", "ampcourse.plots", "matplotlib")

from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.patches import Patch, Rectangle  # noqa: E402
from matplotlib.ticker import MaxNLocator  # noqa: E402

__all__ = [
    "bars",
    "bit_layout",
    "exponent_histogram",
    "format_ranges",
    "image_rows",
    "loss_curves",
    "number_line",
    "scale_curve",
    "training_curves",
    "type_table",
]

Tensors = torch.Tensor | Iterable[torch.Tensor]

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_BLUE, _RED, _GREEN, _ORANGE, _PINK = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7"
_LINE_COLOURS = (_BLUE, _RED, "black", _GREEN, _PINK)
_LINE_STYLES = ("-", "-", "-", "--", ":")
_MOST_TICKS = 2000


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", metadata={"Software": None})
        return png.getvalue()


def _canvas(height: float, title: str = "", rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = _Picture(figsize=(8, height), dpi=100, layout="constrained", facecolor="white")
    panels = list(figure.subplots(rows, sharex=True, squeeze=False)[:, 0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    if title:
        figure.suptitle(title)
    return figure, panels


def bit_layout(
    formats: Sequence[FormatLike] = ("fp32", "fp16", "bf16"), value: float | None = None
) -> Figure:
    """Draw the sign, exponent and mantissa fields, filled with the bits of `value` if given."""
    described = [float_format(format) for format in formats]
    title = "" if value is None else f"How {value} is stored"
    figure, (axes,) = _canvas(0.9 + 0.7 * len(described), title)
    colours = {"sign": _ORANGE, "exponent": _BLUE, "mantissa": _GREEN}
    for row, format in enumerate(described):
        fields = [
            "sign",
            *["exponent"] * format.exponent_bits,
            *["mantissa"] * format.mantissa_bits,
        ]
        caption = f"1 + {format.exponent_bits} + {format.mantissa_bits} bits"
        bits = " " * format.bits
        if value is not None:
            stored = round_to(value, format).item()
            bits, caption = _bits_of(stored, format), f"{caption}, holding {stored:.10g}"
        for column, (field, bit) in enumerate(zip(fields, bits, strict=True)):
            axes.add_patch(Rectangle((column, -row), 1, 0.5, fc=colours[field], ec="white"))
            axes.text(column + 0.5, 0.23 - row, bit, ha="center", va="center", color="white")
        axes.text(-0.3, 0.23 - row, format.name, ha="right", va="center", weight="bold")
        axes.text(0, -0.1 - row, caption, va="top", size=9)
    axes.set(xlim=(-2.5, max(f.bits for f in described)), ylim=(0.6 - len(described), 0.6))
    axes.axis("off")
    legend = [Patch(color=colour, label=field) for field, colour in colours.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _bits_of(value: float, format: FloatFormat) -> str:
    """The bits of a value that the format holds exactly."""
    one_binade = 2**format.mantissa_bits
    if math.isnan(value):
        code = 2 ** (format.bits - 1) - 1
    elif math.isinf(value):
        code = (2**format.exponent_bits - 1) * one_binade
    else:
        exponent = math.frexp(max(abs(value), format.smallest_normal))[1] - 1
        gaps = round(abs(value) / (2.0**exponent * format.eps))
        code = (exponent + format.bias - 1) * one_binade + gaps
    return f"{int(math.copysign(1, value) < 0)}{code:0{format.bits - 1}b}"


def number_line(
    format: FormatLike,
    low: float,
    high: float,
    marks: Mapping[str, float] | None = None,
    title: str = "",
) -> Figure:
    """Draw every value of `format` from `low` to `high`, and where each of `marks` rounds to."""
    described = float_format(format)
    values = _values_between(described, low, high)
    figure, (axes,) = _canvas(
        2.1, title or f"Every {described.name} value from {low:g} to {high:g}"
    )
    subnormal = [value for value in values if 0 < abs(value) < described.smallest_normal]
    axes.vlines(values, 0, 0.35, color=_BLUE)
    if subnormal:
        axes.vlines(subnormal, 0, 0.35, color=_ORANGE, label="subnormal")
        axes.legend(loc="upper right", frameon=False)
    for label, exact in (marks or {}).items():
        rounded = round_to(exact, described, saturate=True).item()
        axes.plot(exact, 0.7, "o", color=_RED)
        axes.text(exact, 0.82, label, ha="center", color=_RED)
        axes.annotate(
            "", (rounded, 0.37), (exact, 0.7), arrowprops={"arrowstyle": "->", "ec": _RED}
        )
    margin = 0.03 * (high - low)
    axes.set(xlim=(low - margin, high + margin), ylim=(0, 1.1), yticks=[])
    if len(values) <= 14:
        axes.set_xticks(values, [f"{value:.6g}" for value in values])
    axes.spines["left"].set_visible(False)
    return figure


def _values_between(format: FloatFormat, low: float, high: float) -> list[float]:
    if not low < high:
        raise ValueError(f"low is {low} and high is {high}. Give low < high.")
    values: list[float] = []
    value = round_to(low, format, saturate=True)
    while value <= min(high, format.max):
        if value >= low:
            values.append(value.item())
        if len(values) > _MOST_TICKS:
            raise ValueError(
                f"{format.name} has more than {_MOST_TICKS} values from {low} to {high}, too many "
                "to tell apart. Choose a narrower range or a smaller format."
            )
        # Going up from a negative power of two, the gap is the narrower one nearer to zero.
        value = value + spacing(value.nextafter(value + format.max), format)
    return values


def format_ranges(formats: Sequence[FormatLike] = ("fp32", "bf16", "fp16")) -> Figure:
    """Draw the positive range of each format on a logarithmic axis."""
    described = [float_format(format) for format in formats]
    figure, (axes,) = _canvas(1.3 + 0.45 * len(described), "The range of each format")
    for row, format in enumerate(described):
        first, normal, last = format.smallest_subnormal, format.smallest_normal, format.max
        axes.barh(row, normal - first, 0.55, first, color=_ORANGE)
        axes.barh(row, last - normal, 0.55, normal, color=_BLUE)
        axes.text(first, row, f"{first:.1g} ", ha="right", va="center", size=9)
        axes.text(last, row, f" {last:.5g}", va="center", size=9)
    low, high = min(f.smallest_subnormal for f in described), max(f.max for f in described)
    margin = (high / low) ** 0.14
    axes.set(xscale="log", xlim=(low / margin, high * margin), ylim=(len(described) - 0.5, -0.5))
    axes.set_yticks(range(len(described)), [format.name for format in described])
    legend = [Patch(color=_ORANGE, label="subnormal"), Patch(color=_BLUE, label="normal")]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def exponent_histogram(
    tensors: Tensors | Mapping[str, Tensors], format: FormatLike = "fp16", title: str = ""
) -> Figure:
    """Draw how the magnitudes of the elements lie against the range of `format`.

    A mapping gives one labelled panel for each entry. Shares are those of the non-zero, finite
    elements; the others have no exponent to draw, and the panel's heading counts them.
    """
    described = float_format(format)
    groups = tensors if isinstance(tensors, Mapping) else {"": tensors}
    values = {label: flatten(group) for label, group in groups.items()}
    exponents = {label: v[v.isfinite() & (v != 0)].abs().log2() for label, v in values.items()}
    vanishes = math.log2(described.smallest_subnormal) - 1
    normal, largest = math.log2(described.smallest_normal), math.log2(described.max)
    everything = torch.cat([*exponents.values(), torch.tensor([vanishes, largest])])
    left, right = math.floor(everything.min()) - 5, math.ceil(everything.max()) + 5
    zones = (
        (left, vanishes, _RED, "rounds to zero"),
        (vanishes, normal, _ORANGE, "subnormal"),
        (normal, largest, "white", "normal"),
        (largest, right, _PINK, "overflows"),
    )
    figure, panels = _canvas(1.4 + 1.5 * len(values), title, rows=len(values))
    for axes, label in zip(panels, values, strict=True):
        for start, end, colour, _ in zones:
            axes.axvspan(start, end, color=colour, alpha=0.2, lw=0)
        drawn = max(len(exponents[label]), 1)
        counts, edges = np.histogram(exponents[label].numpy(), np.arange(left, right + 1))
        axes.bar(edges[:-1], 100 * counts / drawn, 0.9, align="edge", color=_BLUE)
        stats = range_stats(values[label], described)
        facts = [f"{stats.underflow / drawn:.0%} round to zero"]
        facts += [f"{stats.overflow / drawn:.0%} overflow"]
        facts += [f"{stats.zero:,} were zero already"] if stats.zero else []
        facts += [f"{stats.nonfinite:,} were not finite"] if stats.nonfinite else []
        axes.set_title(f"{label}{': ' if label else ''}{', '.join(facts)}", loc="left", size=10)
        axes.set(xlim=(left, right), ylabel="% of values")
    panels[-1].xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    panels[-1].set_xlabel("magnitude")
    legend = [
        Patch(fc=c, ec="grey", alpha=0.3, label=f"{described.name}: {n}") for *_, c, n in zones
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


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
    """
    figure, (axes,) = _canvas(3.4, title)
    for index, (label, run) in enumerate(runs.items()):
        colour, style = _LINE_COLOURS[index % 5], _LINE_STYLES[index % 5]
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
            first_bad = _spelled(values[bad_steps[0] - 1])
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
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def training_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    """Draw a runner's `history`: a panel for the loss, the accuracy and the loss scale."""
    names = list(dict.fromkeys(name for row in history for name in row))
    kinds = [k for k in ("loss", "accuracy", "loss_scale") if any(n.endswith(k) for n in names)]
    figure, panels = _canvas(0.6 + 2 * len(kinds), rows=len(kinds))
    for axes, kind in zip(panels, kinds, strict=True):
        for index, name in enumerate(n for n in names if n.endswith(kind)):
            values = [row.get(name, math.nan) for row in history]
            axes.plot(
                range(1, len(values) + 1), values, ".-", color=_LINE_COLOURS[index % 5], label=name
            )
        axes.set_ylabel(kind.replace("_", " "))
        if kind == "loss_scale":
            axes.set_yscale("log", base=2)
        else:
            axes.legend(frameon=False)
    panels[-1].set_xlabel("epoch")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _spelled(nonfinite: float) -> str:
    return "NaN" if math.isnan(nonfinite) else str(nonfinite)


def scale_curve(scales: Sequence[float], title: str = "") -> Figure:
    """Draw the loss scale that each step used. A step after which it fell was skipped."""
    figure, (axes,) = _canvas(3, title)
    values, steps = np.array(scales, dtype=float), np.arange(1, len(scales) + 1)
    axes.step(steps, values, where="post", color=_BLUE, label="loss scale")
    skipped = np.flatnonzero(values[1:] < values[:-1])
    axes.plot(steps[skipped], values[skipped], "x", color=_RED, label="inf or NaN: step skipped")
    axes.set_yscale("log", base=2)
    axes.set(xlabel="step", ylabel="loss scale")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def bars(values: Mapping[str, float], title: str = "", *, label: str = "{:g}") -> Figure:
    """Draw one horizontal bar for each entry. `label` is the format of the number beside it."""
    figure, (axes,) = _canvas(0.8 + 0.38 * len(values), title)
    numbers = np.array([float(value) for value in values.values()])
    finite = np.isfinite(numbers)
    lengths = np.where(finite, numbers, np.abs(numbers[finite]).max(initial=0) or 1)
    drawn = axes.barh(list(values), lengths, 0.65, color=[_BLUE if ok else _RED for ok in finite])
    captions = [label.format(n) if math.isfinite(n) else _spelled(n) for n in numbers]
    axes.bar_label(drawn, captions, padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    return figure


def image_rows(rows: Mapping[str, torch.Tensor], title: str = "") -> Figure:
    """Draw rows of 28 x 28 images with values from 0 (white) to 1 (black)."""
    figure, panels = _canvas(0.4 + 0.72 * len(rows), title, rows=len(rows))
    for axes, (label, images) in zip(panels, rows.items(), strict=True):
        side_by_side = torch.cat(list(images.detach().cpu().float().reshape(-1, 28, 28)), dim=1)
        axes.imshow(side_by_side, cmap="gray_r", vmin=0, vmax=1)
        for left in range(0, side_by_side.shape[1], 28):
            axes.add_patch(
                Rectangle((left - 0.5, -0.5), 28, 28, fill=False, ec="silver", clip_on=False)
            )
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure


def type_table(columns: Mapping[str, Sequence[tuple[str, torch.dtype]]], title: str = "") -> Figure:
    """Draw the result type of each operation. Every column lists the same operations in order."""
    operations = [name for name, _ in next(iter(columns.values()))]
    figure, (axes,) = _canvas(0.9 + 0.3 * len(operations), title)
    colours = {torch.float32: _BLUE, torch.float16: _RED, torch.bfloat16: _GREEN}
    for column, entries in enumerate(columns.values()):
        for row, (_, dtype) in enumerate(entries):
            axes.barh(row, 0.94, 0.86, column - 0.47, color=colours.get(dtype, "grey"))
            name = str(dtype).removeprefix("torch.")
            axes.text(column, row, name, ha="center", va="center", color="white")
    axes.set_xticks(range(len(columns)), list(columns))
    axes.set_yticks(range(len(operations)), operations)
    axes.set(frame_on=False, ylim=(len(operations) - 0.5, -0.5))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure
