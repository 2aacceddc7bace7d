"""Every limit by which the doctor tells harm from ordinary rounding, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """The limits by which the doctor judges.

    An error is the root mean square of a tensor's distance from its shadow, over its size.
    """

    # Errors
    harmless: float = 0.02  # One rounding to bf16 is 0.002, and that drifts up in a deep model.
    noticeable: float = 0.05  # What a suspect must still cause when it leaves a module
    spreading: float = 0.1  # What a product then carries into all its results
    gross: float = 0.2  # No chain of ordinary roundings comes to this.
    gross_at_once: float = 0.3  # A smaller error may be one odd batch's, and must be seen twice.
    wrong_gradient: float = 0.3  # The noise of a batch is larger than anything below.
    wrong_sample: float = 0.5  # One sample of a batch is then another sample.
    only_noise: float = 0.7  # Two runs in fp32 that differ so much have no right digits either.
    leap: float = 8  # An error this many times that of the inputs has not drifted there.

    # Values that become equal
    long_sum: int = 16  # Fewer additions in a row cannot lose much.
    collapsed: float = 0.8  # The share of differences that must have become zero
    became_equal: float = 0.1  # A good fit leaves fewer of its differences at exactly zero.
    levels: float = 25  # Values that spread over fewer gaps than this are coarse.
    merged_points: float = 0.75  # With fewer distinct points left, a layer cannot part them.
    wrong_choices: float = 0.2  # Near ties always flip a few indices.
    ranked_spread: float = 4  # In gaps. Scores that spread less fall onto some twenty numbers.
    few_values: int = 16  # So few numbers can be far off by chance.

    # Updates, as the share of the intended change that arrives
    lost: float = 0.3
    partly_lost: float = 0.7
    lost_part: float = 0.03  # A part that is always lost adds up, where the rest is mostly noise.
    notable_part: float = 0.001  # A smaller one is not worth a note.
    least_change: float = 5e-5  # Relative to the values. A smaller one needs 10,000 steps to tell.
    negligible_step: float = 1e-6  # Relative to the values, and near what fp32 itself resolves
    looks_to_recover: int = 3  # Updates that arrive in so many steps in a row are no longer lost.
    long_step: float = 10  # Updates this many times too long can make a loss rise,
    wild_step: float = 100  # and these always do harm.

    # The loss scale
    high_scale: float = 1024  # What vanishes under it is mostly too small to train anything.
    least_hand_made_scale: float = 64  # A smaller factor is a weight of the loss.
    largest_clipping_norm: float = 10  # Limits for clipping are seldom above it.
    skips_in_a_row: int = 3  # A working scaler has lowered its scale by then.
    steps_to_settle: int = 8  # After so many without an overflow, even a scale below 1 is working.

    # The course of the loss, as multiples of the first
    rising_loss: float = 0.5  # A rise by this much confirms a fault that was only possible.
    high_loss: float = 3
    exploded_loss: float = 30  # Many runs get over a smaller spike in their first steps.
    exploded_loss_before_inf: float = 10
    exploded_weights: float = 3

    # What a look may cost
    largest_record: int = 2**31  # Bytes that a light look keeps alive
    largest_table: int = 2**22  # Elements of a buffer whose values from before a cast are kept
    sample_size: int = 2**14  # Elements by which the update of a large tensor is judged


LIMITS = Thresholds()
