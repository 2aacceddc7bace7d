"""Every limit that the comparison judges by. docs/benchmarks.md has the false alarms they give."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    #: Elements kept of each tensor, so that a large model's recording fits in memory.
    sample_size: int = 1024
    #: Lower values are a mask, whose size depends on the type.
    mask_below: float = -1e4
    #: Two runs of one script may differ by this much, which leaves room for sums in another order.
    repeat_error: float = 1e-4
    #: Rounding cannot explain a larger difference in inputs or initial weights. It is 25 times
    #: the most that bf16 changes a number by.
    other_values: float = 0.1
    #: Outputs and losses may always differ by this much.
    output_error: float = 0.03
    #: And by this many times the control's difference. The control is one draw of a chaotic
    #: process, and rounds less often than a model that is all in 16 bits.
    output_margin: float = 8.0
    #: A tensor may always move this much less or more, as under a slightly different rate.
    movement_error: float = 0.15
    #: A 16-bit tensor may always be this much smaller or larger.
    size_error: float = 0.05
    #: Both plus this many times the control's error, which is an average and so varies less.
    share_margin: float = 3.0
    #: Plus this many standard deviations of unbiased rounding. There are thousands of tests.
    deviations: float = 4.0
    #: Where the control differs by more, rounding alone decides the course.
    chaos: float = 0.5
    #: Chaos may reach the control this many steps later than the run as written.
    head_start: int = 2
    #: Harm that builds up stays, so a difference counts once seen this many times in a row.
    persistence: int = 3
    #: A difference in outputs or losses that heals within this share of the run is no harm.
    excursion: float = 0.1
    #: Gradients underflow if this much more of them is zero than in fp32. ReLUs flip far fewer.
    lost_gradients: float = 0.1
    #: Updates are lost if this much of a tensor stands still that moves in fp32.
    lost_updates: float = 0.5
    #: Compiled code differs from its first call on, so this many backward passes are compared.
    compiled_passes: int = 16
    #: A compiled gradient may always differ by this much, which the noise of a batch exceeds.
    compiled_gradient: float = 0.3
    #: Where compiled code has parted, the first module whose output differs by this much is named.
    compiled_output: float = 0.05
    #: From equal weights no chaos has grown yet, so a first loss that differs more is a harm.
    first_loss_error: float = 0.1


LIMITS = Thresholds()
