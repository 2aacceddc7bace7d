"""Checks and hints for lesson 13."""

import itertools
import math

import torch
from torch import nn
from torch.nn import functional as F

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    WrongAnswerError,
    as_number,
    as_tensor,
    close,
    describe,
    device_type,
    expect,
    forbid,
    require,
    seeds,
)
from ampcourse.numerics.formats import SIXTEEN_BITS

CHECKS = Checks(also_on_a_gpu=True)

_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_IGNORED = -100


def _call(
    answer: Answer,
    *arguments: torch.Tensor | float,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    autocast: bool = False,
) -> torch.Tensor:
    """Return the answer's result, which has to have this dtype and shape and spare the inputs."""
    given = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
    with torch.autocast(device_type(), dtype, enabled=autocast):
        result = as_tensor(answer(*given))
    require(
        all(map(close, given, arguments)),
        "Your function changed its inputs. Assigning to elements, `*=` and methods that end in _ "
        "work in place, and .float() makes no copy of an fp32 tensor.",
    )
    require(
        result.dtype == dtype and result.shape == shape,
        f"The result should be a {dtype} tensor of shape {tuple(shape)}, but is "
        f"{describe(result)}.",
    )
    return result


def _gradient(result: torch.Tensor, inputs: torch.Tensor, if_detached: str) -> torch.Tensor:
    require(result.requires_grad, if_detached)
    try:
        (gradient,) = torch.autograd.grad(result.sum(), inputs, allow_unused=True)
    except RuntimeError as error:
        require(
            "inplace" not in str(error),
            "backward fails, because you changed a tensor in place that it needs. Make a new "
            "one, for example with masked_fill or torch.where.",
        )
        raise
    require(gradient is not None, if_detached)
    return gradient


class _Drifting(nn.Module):
    """A model in which one class gains or loses probability as the positions grow."""

    def __init__(self, dtype: torch.dtype, direction: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.3 * torch.randn(96, 7))
        self.dtype = dtype
        self.direction = direction
        self.starts: set[int] = set()
        self.autocast_states: set[bool] = set()

    def forward(self, tokens: torch.Tensor, start: int = 0) -> torch.Tensor:
        self.starts.add(start)
        self.autocast_states.add(torch.is_autocast_enabled(device_type()))
        drift = F.one_hot(tokens % 7, 7) * (tokens.unsqueeze(-1) / 96) * math.log1p(start) / 4
        return (self.table[tokens] + self.direction * drift).to(self.dtype)


@CHECKS.add(
    Exercise("shift_error", "A shift test", points=2, minutes=6),
    "model(tokens, start=shift) gives logits of the shape (batch, tokens, classes). Call .float() "
    "on them, and then .softmax(dim=-1).",
    "Subtract the two tensors of probabilities. Take .abs(), then .max(), then .item().",
)
def shift_error(answer: Answer) -> None:
    cases = itertools.product((False, True), _NAMES, ((300, -1), (4096, 1), (0, 1)))
    for autocast, dtype, (shift, direction) in cases:
        model, tokens = _Drifting(dtype, direction), torch.randint(96, (3, 10))
        with torch.autocast(device_type(), torch.bfloat16, enabled=autocast):
            got = answer(model, tokens, shift)
        require(
            model.starts == {0, shift},
            f"With a shift of {shift}, run the `model` that you are given with start=0 and with "
            f"start={shift}. The starts that it saw: {sorted(model.starts) or 'none'}.",
        )
        require(
            model.autocast_states == {autocast},
            f"You switch autocast {'off' if autocast else 'on'}. Leave that to the caller, who "
            "chooses the format to test.",
        )
        require(
            not isinstance(got, torch.Tensor),
            f"The result should be a Python float, but is {describe(got)}.",
        )
        with torch.no_grad():
            early, late = model(tokens), model(tokens, shift)
        change = late.double().softmax(-1) - early.double().softmax(-1)
        expect(
            as_number(got),
            change.abs().max(),
            f"For {_NAMES[dtype]} logits and a shift of {shift}, the largest change is "
            f"{change.abs().max():.6f}, and you return {as_number(got):.6f}.",
            {
                "That is the change of a logit, not of a probability.": (late - early).abs().max(),
                "That is the mean change, in which one bad token would hide.": change.abs().mean(),
                "That is the largest rise. A probability can also fall.": change.max(),
                "That is the largest fall. A probability can also rise.": -change.min(),
            },
            "Take the softmax over the last dimension, and compare at all of the given `tokens`."
            if dtype == torch.float32
            else "The logits have to be in fp32 before the softmax.",
            atol=2e-6,
        )


def _turned(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.double().chunk(2, dim=-1)
    cos, sin = angles.double().cos(), angles.double().sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _frequencies(features: int, base: float) -> torch.Tensor:
    return base ** -(torch.arange(0, features, 2, dtype=torch.float64) / features)


@CHECKS.add(
    Exercise("rotate_by_position", "Rotary positions that stay sharp", points=3, minutes=10),
    "Start from HastyRotary. Replace each 8 by half the number of features, and 10_000 by base.",
    "Autocast rounds the inputs of @, and leaves those of * alone. A column of positions times a "
    "row of frequencies gives the same table of angles with either.",
    "Keep positions, frequencies and angles in fp32, and convert only the result to x.dtype. Give "
    "torch.arange the argument device=x.device.",
)
def rotate_by_position(answer: Answer) -> None:
    forbid(answer, "rotary", "apply_rotary_pos_emb")
    for features, base in ((16, 10_000.0), (6, 10_000.0), (16, 500.0)):
        x, positions = 2 * torch.rand(2, 3, 5, features) - 1, torch.tensor([3, 4, 9, 0, 60])
        frequencies = _frequencies(features, base)
        angles = positions[:, None] * frequencies
        expect(
            _call(answer, x, positions, base, dtype=x.dtype, shape=x.shape),
            _turned(x, angles),
            f"With {features} features and a base of {base:g}, the result is wrong even in fp32.",
            {
                "The hands turn the wrong way: check the signs of the sines.": _turned(x, -angles),
                "You number the tokens from 0. Use `positions`.": _turned(
                    x, torch.arange(5)[:, None] * frequencies
                ),
                "You use 10,000 whatever `base` is.": _turned(
                    x, positions[:, None] * _frequencies(features, 10_000.0)
                ),
            },
            "Compare it with HastyRotary: hand i has the frequency base ** -(i / (n/2)), and both "
            "turned halves are computed from the halves as they were before the turn.",
            atol=1e-3,
        )
    for autocast, dtype in itertools.product((False, True), reversed(SIXTEEN_BITS)):
        x, positions = (2 * torch.rand(1, 2, 8, 16) - 1).to(dtype), torch.arange(9001, 9009)
        frequencies = _frequencies(16, 10_000.0)
        angles = positions[:, None] * frequencies
        rounded = {
            "The positions were rounded to 16 bits.": positions.to(dtype)[:, None] * frequencies,
            "The frequencies were rounded to 16 bits, and the position multiplies their error.": (
                positions[:, None] * frequencies.to(dtype).double()
            ),
            "The angles were rounded to 16 bits before the cosine.": angles.to(dtype),
        }
        expect(
            _call(answer, x, positions, dtype=dtype, shape=x.shape, autocast=autocast),
            _turned(x, angles),
            f"For {_NAMES[dtype]} features near position 9000, the result is wrong.",
            {explanation: _turned(x, wrong) for explanation, wrong in rounded.items()},
            "It is right until autocast is on, which rounds the inputs of @ and einsum."
            if autocast
            else "Positions, frequencies and angles all have to stay in fp32.",
            atol=0.025,
        )


def _attended(
    scores: torch.Tensor, values: torch.Tensor, visible: torch.Tensor | None = None
) -> torch.Tensor:
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1).nan_to_num() @ values.double()


def _scores(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return queries.double() @ keys.double().mT / math.sqrt(queries.shape[-1])


def _check_plain_attention(answer: Answer) -> None:
    for tokens, features in ((6, 16), (5, 4)):
        queries, keys, values = torch.randn(3, 2, 3, tokens, features)
        visible = torch.ones(tokens, tokens, dtype=torch.bool).tril()
        scores = _scores(queries, keys)
        expect(
            _call(answer, queries, keys, values, visible, dtype=values.dtype, shape=values.shape),
            _attended(scores, values, visible),
            "With a causal mask, the result is wrong even in fp32.",
            {
                "Divide the scores by the root of the number of features.": _attended(
                    scores * math.sqrt(features), values, visible
                ),
                "The number of features is not always 16. Take it from the queries' shape.": (
                    _attended(scores * math.sqrt(features / 16), values, visible)
                ),
                "The mask has no effect.": _attended(scores, values),
                "A score of 0 hides nothing, since exp(0) is 1.": _attended(
                    scores * visible, values
                ),
            },
            "Replace the scores where `visible` is False, before a softmax over the last "
            "dimension.",
            atol=1e-4,
        )


def _check_empty_rows(answer: Answer, dtype: torch.dtype) -> None:
    inputs = torch.randn(3, 2, 3, 6, 8).to(dtype).requires_grad_()
    queries, keys, values = inputs
    is_text = torch.arange(6) >= torch.tensor([2, 0]).view(2, 1, 1, 1)
    visible = torch.ones(6, 6, dtype=torch.bool).tril() & is_text
    result = _call(answer, queries, keys, values, visible, dtype=dtype, shape=values.shape)
    require(
        result.isfinite().all(),
        f"A padded batch in {_NAMES[dtype]} gives NaN. Softmax of a row of -inf is 0 / 0, and "
        "multiplying NaN by 0 does not remove it.",
    )
    require(
        (result[0, :, :2] == 0).all(),
        "A token that may read nothing should receive zeros. With a finite constant, softmax "
        "spreads its weights over the hidden tokens, so clear them afterwards.",
    )
    exact = _attended(_scores(queries, keys), values, visible)
    expect(result, exact, "In a padded batch, the real tokens' results are wrong.", atol=0.04)
    gradient = _gradient(result, inputs, "The result has no gradient. Do not detach it.")
    require(
        gradient.isfinite().all(),
        "The result is right, but a gradient is NaN. The backward pass still meets the NaN that "
        "you removed. With a finite constant in place of -inf, it never arises.",
    )


def _check_large_scores(answer: Answer, dtype: torch.dtype, autocast: bool) -> None:
    # Whole numbers, so that fp32 has the scores exactly. They are near 90,000 and differ by little.
    queries, keys, values = torch.randint(-1, 2, (3, 1, 2, 6, 16)).to(dtype)
    queries[..., 0], keys[..., 0] = 600, 600
    visible = torch.ones(6, 6, dtype=torch.bool).tril()
    arguments = (queries, keys, values, visible)
    advice = (
        "It is right until autocast is on, which casts the inputs of @ back to 16 bits. "
        "Switch it off."
        if autocast
        else "Convert the queries and the keys to fp32 before you multiply them."
    )
    try:
        result = _call(answer, *arguments, dtype=dtype, shape=values.shape, autocast=autocast)
    except RuntimeError as error:
        if "without overflow" not in str(error):
            raise
        raise WrongAnswerError(
            f"Your scores are in {_NAMES[dtype]}, where the mask's constant does not fit. {advice}"
        ) from error
    expect(
        result,
        _attended(_scores(queries, keys), values, visible),
        f"With large scores from {_NAMES[dtype]} inputs, the result is wrong.",
        otherwise=advice,
        atol=0.03,
    )


def _check_hidden_scores(answer: Answer, dtype: torch.dtype) -> None:
    queries, keys, values = torch.randn(3, 1, 1, 2, 4).to(dtype)
    queries[..., 0], keys[..., 0] = 1000, torch.tensor([-1000.0, min(1e9, torch.finfo(dtype).max)])
    visible = torch.tensor([[True, False], [True, True]])
    advice = "Replace hidden scores instead of adding to them, and by a far lower number."
    if dtype == torch.float16:
        advice = (
            "The inputs are fp16, but the scores are fp32 and can be below fp16's lowest number."
        )
    expect(
        _call(answer, queries, keys, values, visible, dtype=dtype, shape=values.shape),
        values,
        "With a visible score of -500,000 and a large hidden one, only the visible token should be "
        f"read. {advice}",
        atol=1e-4,
    )


@CHECKS.add(
    Exercise("safe_attention", "A safe mask", points=3, minutes=12),
    "Put everything inside `with torch.autocast(queries.device.type, enabled=False):`, and call "
    ".float() on the queries, the keys and the values before you multiply them.",
    "scores.masked_fill(~visible, constant) replaces the hidden scores. As nothing is added to it, "
    "torch.finfo(torch.float32).min is a safe constant.",
    "With a finite constant, an empty row gets equal weights and no NaN. Multiply the weights by "
    "`visible` to make them zeros.",
)
def safe_attention(answer: Answer) -> None:
    forbid(
        answer,
        "scaled_dot_product_attention",
        "multi_head_attention_forward",
        "MultiheadAttention",
        "flex_attention",
    )
    _check_plain_attention(answer)
    for dtype in _NAMES:
        _check_empty_rows(answer, dtype)
    for autocast, dtype in itertools.product((False, True), reversed(SIXTEEN_BITS)):
        _check_large_scores(answer, dtype, autocast)
    for dtype in (torch.float32, torch.float16):
        _check_hidden_scores(answer, dtype)


def _normed(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()


@CHECKS.add(
    Exercise("rms_norm", "RMSNorm", points=2, minutes=6),
    "Convert x to fp32 before you square it. After the square it is too late.",
    "Take the mean with dim=-1 and keepdim=True, so that each token is divided by its own number. "
    "Convert to x.dtype last of all, after multiplying by the weight.",
)
def rms_norm(answer: Answer) -> None:
    forbid(answer, "rms_norm", "RMSNorm", "LlamaRMSNorm")
    for shape, eps in (((2, 5, 8), 1e-6), ((3, 12), 0.5)):
        x, weight = torch.randn(shape) + 1, torch.rand(shape[-1]) + 0.5
        squares = x.square()
        expect(
            _call(answer, x, weight, eps, dtype=x.dtype, shape=shape),
            _normed(x, eps) * weight,
            f"With eps={eps:g}, the result is wrong even in fp32.",
            {
                "The weight is missing.": _normed(x, eps),
                "Each token needs its own mean, over the last dimension.": (
                    x / (squares.mean() + eps).sqrt() * weight
                ),
                "Take the mean of the squares, not their sum.": (
                    x / (squares.sum(-1, keepdim=True) + eps).sqrt() * weight
                ),
                "Use the eps that you are given.": _normed(x, 1e-6) * weight,
                "eps belongs under the root.": (
                    x / (squares.mean(-1, keepdim=True).sqrt() + eps) * weight
                ),
            },
            "Work in fp32, and follow the formula: it has the mean of the squares, not a variance.",
            atol=1e-4,
        )
    for dtype, fp32_weight in itertools.product(reversed(SIXTEEN_BITS), (False, True)):
        x = (torch.randn(5, 32) * torch.tensor([1, 1, 1, 1e-3, 0])[:, None]).to(dtype)
        x[1, 3], x[2, :8] = 300, -60_000
        weight = (torch.rand(32) + 0.5).to(torch.float32 if fp32_weight else dtype)
        result = _call(answer, x, weight, dtype=dtype, shape=x.shape)
        require(
            result[1:3].any(dim=-1).all(),
            f"In {_NAMES[dtype]}, a token with a large feature comes out as zeros. Its square, or "
            "the mean of the squares, overflowed: both have to be in fp32.",
        )
        expect(
            result,
            _normed(x, 1e-6) * weight,
            f"In {_NAMES[dtype]}, the result is wrong for a very large or a very small token.",
            otherwise="Do all the arithmetic in fp32, and keep the default eps of 1e-6.",
            rtol=3 * torch.finfo(dtype).eps,
            atol=1e-5,
        )


def _token_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.double().transpose(1, 2), labels, reduction="none")


def _loss_and_gradient(
    answer: Answer, logits: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    loss = _call(answer, logits, labels, dtype=torch.float32, shape=())
    return loss, _gradient(
        loss,
        logits,
        "backward would not reach the logits. Compute the loss from them, even if no token counts.",
    )


@CHECKS.add(
    Exercise("token_loss", "The loss", points=2, minutes=8),
    "logits.float().log_softmax(dim=-1) has the logarithm of every probability. `labels != -100` "
    "says which tokens count.",
    "gather(-1, labels.unsqueeze(-1)) picks each label's entry, but -100 is no valid index. "
    "Replace it by 0 first, and leave those tokens out of the sum.",
    "Divide the sum by the number of tokens that count, or by 1 if there are none.",
)
def token_loss(answer: Answer) -> None:
    forbid(answer, "cross_entropy", "CrossEntropyLoss", "nll_loss", "NLLLoss")
    for number in seeds(2):
        classes = (128, 20)[number]
        for dtype, size in itertools.product(_NAMES, (2, 100)):
            logits = (size * torch.randn(3, 12, classes)).to(dtype).requires_grad_()
            labels = torch.randint(classes, (3, 12))
            labels[0, :9], labels[1, -2:], labels[2, 0] = _IGNORED, _IGNORED, 0
            losses, counts = _token_losses(logits, labels), labels != _IGNORED
            right = losses.sum() / counts.sum()
            loss, gradient = _loss_and_gradient(answer, logits, labels)
            require(
                loss.isfinite(),
                "With logits in the hundreds, your loss is not finite. A tiny probability becomes "
                "0, and its logarithm -inf. Use log_softmax or logsumexp.",
            )
            expect(
                loss,
                right,
                f"For {_NAMES[dtype]} logits the loss is {right.item():.5f}, and you return "
                f"{loss.item():.5f}.",
                {
                    "The sign is wrong.": -right,
                    "That is the sum, not the mean.": losses.sum(),
                    "Divide by the number of tokens that count, not of all tokens.": losses.mean(),
                    "That is the mean of the texts' means. Each token should count equally.": (
                        losses.sum(1) / counts.sum(1)
                    ).mean(),
                },
                "Take log_softmax over the last dimension, with no small number added. Use the "
                "labels where they stand, and leave out exactly the tokens with -100."
                if dtype == torch.float32
                else "Convert the logits to fp32 first, before the softmax.",
                rtol=5e-6,
            )
            expect(
                gradient,
                torch.autograd.grad(right, logits)[0],
                "The loss is right, but its gradient is not. Have you detached a part of it?",
                atol=1e-3,
            )
    for dtype in _NAMES:
        logits = (torch.randn(4, 32, 96) - 10).to(dtype).requires_grad_()  # their sum is past fp16
        loss, gradient = _loss_and_gradient(answer, logits, torch.full((4, 32), _IGNORED))
        advice = (
            "Do not divide by a count of 0."
            if dtype == torch.float32
            else "Convert the logits to fp32 first in this case too."
        )
        require(
            loss == 0 and not gradient.any(),
            "When every label is -100, the loss and its gradients should be 0. For "
            f"{_NAMES[dtype]} logits, your loss is {loss.item():g}. {advice}",
        )
