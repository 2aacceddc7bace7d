"""Checks and hints for lesson 22."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional as F

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_tensor,
    as_tensor_of,
    as_tuple,
    expect,
    forbid,
    require,
)
from ampcourse.course.memory import working_memory

CHECKS = Checks(also_on_a_gpu=True)
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
_KEEPS_TILES = (
    "Your function needs {:.1f} MB, so it keeps the tiles or something of their size. Hold only "
    "the running results from one tile to the next."
)
_EMPTY_START = (
    "The result is NaN for a row whose first tiles are all hidden, since -inf minus -inf is NaN. "
    "Can the largest score so far begin with a finite number?"
)


def _typed(value: Any, what: str, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor_of(value, what, dtype, shape).detach().double()


def _error(value: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the relative error. NaN counts as the largest."""
    return ((value - exact).norm() / exact.norm()).nan_to_num(math.inf).item()


def _softmax_of(answer: Answer, scores: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
    tiles = (tile.clone() for tile in scores.split(width, dim=1))
    results = zip(as_tuple(answer(tiles), "largest", "total"), ("largest", "total"), strict=True)
    return tuple(_typed(value, f"`{name}`", FP32, (len(scores), 1)) for value, name in results)


def _total(scores: torch.Tensor) -> torch.Tensor:
    return (scores.double() - scores.amax(1, keepdim=True)).exp().sum(1, keepdim=True)


@CHECKS.add(
    Exercise("online_softmax", "Softmax in one pass", points=3, minutes=10),
    "`exp(s - new)` is `exp(s - old) * exp(old - new)`. The second factor is the same for all the "
    "scores that you have added so far.",
    "For each tile: find the new largest score, multiply the total by `exp(old - new)`, and add "
    "the tile's own `exp(scores - new)`.",
    "Begin with `torch.finfo(torch.float32).min` as the largest score, and not with -inf. Convert "
    "each tile with `.float()` first.",
)
def online_softmax(answer: Answer) -> None:
    forbid(answer)
    scores = torch.randn(5, 22) + torch.linspace(-2, 2, 22) * torch.tensor([[1.0], [-1.0]] * 3)[:5]
    largest, total = _softmax_of(answer, scores, 4)
    last_tile = {"That is the last tile's.": scores[:, 20:].amax(1, keepdim=True)}
    expect(largest, scores.amax(1, keepdim=True), "`largest` is wrong.", last_tile)
    tiles = scores.split(4, dim=1)
    so_far = torch.cat([tile.amax(1, keepdim=True) for tile in tiles], 1).cummax(1).values
    uncorrected = sum(
        (tile - so_far[:, [number]]).exp().sum(1, keepdim=True) for number, tile in enumerate(tiles)
    )
    mistakes = {
        "When the largest score rises, the earlier total has to shrink.": uncorrected,
        "Each tile's total was made with that tile's own largest score.": sum(map(_total, tiles)),
    }
    otherwise = "Each term should end up as exp(score - the largest of the whole row), in fp32."
    expect(total, _total(scores), "`total` is wrong.", mistakes, otherwise, rtol=1e-4)

    for shift in (300, -300):
        require(
            _error(_softmax_of(answer, scores + shift, 4)[1], _total(scores + shift)) < 1e-4,
            f"`total` is wrong for scores near {shift}, whose exp does not fit into fp32. Subtract "
            "the largest score that you have really seen, before exp.",
        )
    scores[0, :9], scores[1, 8:] = -math.inf, -math.inf
    total = _softmax_of(answer, scores, 4)[1]
    require(total[0].isfinite(), _EMPTY_START)
    expect(total, _total(scores), "A hidden score should add nothing to `total`.", rtol=1e-4)

    long_rows = torch.randn(2, 1200).to(BF16)
    require(
        _error(_softmax_of(answer, long_rows, 2)[1], _total(long_rows)) < 1e-4,
        "`total` is too coarse for bf16 tiles. Convert each one before any arithmetic.",
    )
    needed = working_memory(answer, (torch.randn(64, 64) for _ in range(100)))
    require(needed < 0.5, _KEEPS_TILES.format(needed))


def _attention_error(
    answer: Answer, inputs: torch.Tensor, visible: torch.Tensor, width: int
) -> float:
    """Run the answer's attention on tiles of this width, and return its error.

    `inputs` has the keys, the values and, in the first rows of a third matrix, the queries.
    """
    queries, keys, values = inputs[2, : len(visible)], inputs[0], inputs[1]
    tiles = zip(keys.split(width), values.split(width), visible.split(width, dim=1), strict=True)
    result = answer(queries.clone(), (tuple(part.clone() for part in tile) for tile in tiles))
    scores = queries.double() @ keys.double().T / math.sqrt(queries.shape[1])
    exact = scores.masked_fill(~visible, -math.inf).softmax(1) @ values.double()
    return _error(_typed(result, "The result", queries.dtype, queries.shape), exact)


@CHECKS.add(
    Exercise("tiled_attention", "Attention in tiles", points=4, minutes=15),
    "Keep three things from tile to tile: the largest score, and the top and the bottom of the "
    "fraction. Divide once, at the end.",
    "The top is a sum of the same exponentials as the bottom, so it needs the same correction.",
    "Make the scores from `.float()` copies, and hide some with `masked_fill`. "
    "Then `top = top * shrink + exponentials @ values.float()`.",
)
def tiled_attention(answer: Answer) -> None:
    forbid(answer, "scaled_dot_product_attention", "flex_attention")
    inputs, everything = torch.randn(3, 22, 8), torch.ones(6, 22, dtype=torch.bool)
    require(
        _attention_error(answer, inputs, everything, 22) < 1e-4,
        "The result is wrong even for one tile. Divide the scores by the root of the number of "
        "features, and the mix of the values by the total of the exponentials.",
    )
    require(
        _attention_error(answer, inputs, everything, 4) < 1e-4,
        "One tile is right, and several are not. When the largest score rises, both the top and "
        "the bottom of the fraction have to shrink.",
    )
    visible = torch.rand(6, 22) < 0.6
    visible[:, 0] = True
    require(
        _attention_error(answer, inputs, visible, 4) < 1e-4,
        "The result is wrong with a mask. A key counts only where `visible` is True.",
    )
    visible[2, :9], visible[2, 12] = False, True
    require(_attention_error(answer, inputs, visible, 4) < 1e-4, _EMPTY_START)

    for sign in (1, -1):
        inputs[0, :, 0], inputs[2, :, 0] = 512, sign * 512
        require(
            _attention_error(answer, inputs.to(FP16), visible, 4) < 0.03,
            f"The result is wrong for fp16 inputs with scores near {sign * 93_000:,}. Convert "
            "queries and keys before you multiply, and give a hidden score less than any other.",
        )
    long_text = torch.randn(3, 1600, 8).to(BF16)
    long_text[1] += 1
    require(
        _attention_error(answer, long_text, torch.ones(4, 1600, dtype=torch.bool), 2) < 0.008,
        "The result is wrong for 800 tiles in bf16. Are both accumulators fp32?",
    )
    needed = working_memory(answer, torch.randn(32, 64), _random_tiles(100))
    require(needed < 0.6, _KEEPS_TILES.format(needed))


def _random_tiles(count: int) -> Iterator[tuple[torch.Tensor, ...]]:
    for _ in range(count):
        yield torch.randn(64, 64), torch.randn(64, 64), torch.ones(32, 64, dtype=torch.bool)


@CHECKS.add(
    Exercise("logit_gradient", "The loss's gradient by hand", points=2, minutes=6),
    "Compare the two printed rows. They differ in only one place, and by a round number.",
    "Begin with `logits.float().softmax(dim=1)`. `gradient[torch.arange(len(labels)), labels]` "
    "picks the label's place in each row.",
)
def logit_gradient(answer: Answer) -> None:
    forbid(answer, "backward", "grad", "vjp", "jacobian")
    for dtype in (FP32, BF16):
        logits, labels = torch.randn(6, 9).to(dtype), torch.randint(9, (6,))
        logits[0, labels[0]] = 10
        given = logits.clone()
        result = _typed(answer(given, labels.clone()), "The gradient", FP32, logits.shape)
        require(torch.equal(given, logits), "Your function changed the logits.")
        probabilities = logits.double().softmax(1)
        right = probabilities - F.one_hot(labels, 9)
        mistakes = {
            "Those are the probabilities. Look at the label's place.": probabilities,
            "It has the wrong sign.": -right,
            "That is the gradient of the mean, and we want that of the sum.": right / 6,
        }
        otherwise = "Compare the two printed rows, and treat each token by its own label."
        if dtype == BF16:
            otherwise = "In bf16, 0.999 is 1. Convert the logits before the softmax."
        expect(result, right, "The gradient is wrong.", mistakes, otherwise, rtol=1e-4, atol=1e-6)


def _loss_errors(
    answer: Any, inputs: tuple[torch.Tensor, ...], chunk: int, scale: float = 1.0
) -> tuple[float, float, float]:
    """The errors of the loss, of hidden's gradient and of the weight's."""
    *tensors, labels = inputs
    own = [tensor.clone().requires_grad_() for tensor in tensors]
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    loss = answer.apply(*own, labels, chunk)
    exact_loss = F.cross_entropy(exact[0] @ exact[1].T, labels)
    loss_error = _error(_typed(loss, "The loss", FP32, ()), exact_loss.detach())
    (scale * loss).backward()
    right = torch.autograd.grad(scale * exact_loss, exact)
    for_hidden, for_weight = (as_tensor(tensor.grad, "A gradient") for tensor in own)
    return loss_error, _error(for_hidden, right[0]), _error(for_weight, right[1])


@CHECKS.add(
    Exercise("ChunkedLoss", "A loss in chunks", points=4, minutes=15),
    "`hidden.split(chunk)` and `labels.split(chunk)` give the chunks. In `forward`, add up their "
    "summed losses, and save only the inputs.",
    "In `backward`, make each chunk's logits again. Their gradient is `logit_gradient` times "
    "`arriving`, divided by the number of all tokens.",
    "Each chunk gives its own rows of hidden's gradient, but only a part of the weight's. Add "
    "those parts up in an fp32 tensor, and convert it at the end.",
)
def chunked_loss(answer: Any) -> None:
    forbid(answer, "LigerFusedLinearCrossEntropyLoss", "linear_cross_entropy")
    small = torch.randn(12, 5), torch.randn(7, 5), torch.randint(7, (12,))
    for chunk, case in ((12, "one chunk"), (4, "several chunks"), (5, "a shorter last chunk")):
        loss_error, *gradient_errors = _loss_errors(answer, small, chunk)
        require(
            loss_error < 1e-5,
            f"The loss is wrong with {case}. It is the mean over all tokens.",
        )
        for name, error in zip(("`hidden`", "`weight`"), gradient_errors, strict=True):
            require(
                error < 1e-4,
                f"The gradient of {name} is wrong with {case}. Each token adds its own part, "
                "divided by the number of all tokens.",
            )
    require(
        max(_loss_errors(answer, small, 4, scale=1024)) < 1e-4,
        "The gradients are wrong if the loss is scaled. Multiply them by the arriving gradient.",
    )

    # Similar tokens with one label, so that all chunks push each sum the same way
    similar = (1 + torch.randn(1200, 4) / 8).to(BF16)
    many = similar, (torch.randn(6, 4) / 8).to(BF16), torch.zeros(1200, dtype=torch.long)
    loss_error, *gradient_errors = _loss_errors(answer, many, 2)
    require(loss_error < 0.005, "Over 600 chunks in bf16, the loss goes wrong. Add it up in fp32.")
    require(
        max(gradient_errors) < 0.02,
        "Over 600 chunks in bf16, a gradient goes wrong. The weight's is a sum over all chunks, so "
        "it needs an fp32 accumulator.",
    )

    hidden, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (1024, 1000))
    labels = torch.randint(1000, (1024,))
    needed = working_memory(lambda: answer.apply(hidden, weight, labels, 16).backward())
    require(
        needed < 1.5,
        f"Your function needs {needed:.1f} MB, where a chunk's logits take 0.06. Does it keep each "
        "chunk's logits or their gradient, or make all of them in one of the two passes?",
    )
