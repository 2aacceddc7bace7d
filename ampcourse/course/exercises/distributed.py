"""Checks and hints for lesson 10. The functions named `_try_...` run on each rank."""

import copy
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_flag,
    close,
    expect,
    forbid,
    joined,
    require,
    seeds,
)
from ampcourse.course.on_ranks import on_ranks

CHECKS = Checks()

Batch = tuple[torch.Tensor, torch.Tensor]
SCALE = 256.0
NOT_FP16 = (
    "The forward pass did not run under torch.autocast(images.device.type, dtype=torch.float16)."
)


def _batches(count: int) -> list[Batch]:
    return [(torch.randn(8, 6), torch.randint(3, (8,))) for _ in range(count)]


def _gradient(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(F.cross_entropy(model(batch[0]), batch[1]), list(model.parameters()))


def _try_training(answer: Answer, model: nn.Module, batches: list[Batch]) -> tuple[Any, ...]:
    outputs: list[torch.Tensor] = []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("cpu", SCALE)

    def spoil_used_gradients(*_: object) -> None:
        for weight in model.parameters():
            weight.grad = torch.full_like(weight, SCALE)

    optimizer.register_step_post_hook(spoil_used_gradients)
    answer(model, optimizer, scaler, batches)
    require({output.dtype for output in outputs} == {torch.float16}, NOT_FP16)
    return joined(model.parameters()), sum(map(len, outputs)), scaler.get_scale()


@CHECKS.add(
    Exercise("train_on_rank", "One rank's loop", points=3, minutes=12),
    "Wrap the model once, before the loop, and call the wrapper: it is what averages.",
    "images[rank::world_size] is one way to take a share. Do the same with the labels.",
    "The rest is lesson 6's loop. DDP takes the mean over the ranks, so do not divide again.",
)
def train_on_rank(answer: Answer) -> None:
    forbid(answer, "SupervisedRunner")
    for _ in seeds(2):
        model, batches = nn.Linear(6, 3), _batches(4)
        batches[2][0][0] *= 1e6  # One example overflows, on whichever rank gets it.
        (weights, seen, scale), (other, other_seen, _) = on_ranks(
            _try_training, answer, model, batches
        )
        require(
            seen == other_seen == 16, f"Each rank should see 16 of the 32 examples, not {seen}."
        )
        require(weights.isfinite().all(), "One batch overflowed, and its step was not skipped.")
        require(close(weights, other), "The ranks' weights differ. Call the model through DDP.")
        whole = copy.deepcopy(model)
        for batch in (*batches[:2], batches[3]):
            for weight, gradient in zip(whole.parameters(), _gradient(whole, batch), strict=True):
                weight.data -= 0.5 * gradient
        expect(
            weights,
            joined(whole.parameters()),
            "The ranks agree, but not with one process on the whole batches. Do they take "
            "different shares? Are old gradients cleared? DDP takes the mean already.",
            atol=3e-3,
        )
        require(scale == SCALE / 2, "One batch overflowed, so the scale should have been halved.")


def _try_accumulating(
    answer: Answer, model: nn.Module, shares: list[list[Batch]]
) -> tuple[Any, ...]:
    types: set[torch.dtype] = set()
    syncs: list[None] = []

    def counting(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        syncs.append(None)
        return allreduce_hook(state, bucket)

    model.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    parallel = DistributedDataParallel(model)
    parallel.register_comm_hook(None, counting)
    answer(parallel, torch.amp.GradScaler("cpu", SCALE), shares[dist.get_rank()])
    require(types == {torch.float16}, NOT_FP16)
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    require(gradients, "The parameters have no gradients. Call backward, and do not clear them.")
    return joined(gradients), len(syncs)


@CHECKS.add(
    Exercise("accumulate_on_rank", "Accumulate without talking", points=3, minutes=10),
    "It is the loop of lesson 6's accumulation. All micro-batches but the last go inside no_sync.",
    "contextlib.nullcontext() is a block that does nothing, so you can write "
    "`with nullcontext() if is_last else model.no_sync():` around both passes.",
)
def accumulate_on_rank(answer: Answer) -> None:
    for count in (3, 1):
        model, shares = nn.Linear(6, 3), [_batches(count), _batches(count)]
        (gradients, syncs), _ = on_ranks(_try_accumulating, answer, model, shares)
        require(syncs > 0, "The ranks never talked. The last micro-batch goes outside no_sync.")
        require(
            syncs == 1,
            f"The ranks talked {syncs} times, not once. The forward pass goes inside no_sync too.",
        )
        each = [joined(_gradient(model, batch)) for share in shares for batch in share]
        right = SCALE * torch.stack(each).mean(dim=0)
        mistakes = {
            "They are added up over the micro-batches, not averaged.": right * count,
            "They are not scaled.": right / SCALE,
            "DDP takes the mean over the ranks already.": right / 2,
        }
        otherwise = "Is it the last micro-batch that goes outside no_sync?"
        expect(gradients, right, "The gradients are wrong.", mistakes, otherwise, atol=SCALE * 2e-3)


def _try_skipping(answer: Answer, losses: tuple[float, float]) -> bool:
    own = losses[dist.get_rank()]
    loss = torch.tensor(own, requires_grad=True) * 1
    result = as_flag(answer(loss))
    require(close(loss, own), "The loss was changed: all_reduce works in place, also after detach.")
    return result


@CHECKS.add(
    Exercise("should_skip", "An agreed skip", points=2, minutes=6),
    "Turn this rank's verdict into a tensor on loss.device that holds 0 or 1, and all-reduce that.",
    "Call all_reduce on every rank, whether its loss is finite or not, and only then decide.",
)
def should_skip(answer: Answer) -> None:
    forbid(answer, "Guard")
    for losses in ((1.0, 2.0), (1.0, math.nan), (math.inf, 1.0), (1.0, -math.inf), (3e38, 3e38)):
        right = not all(map(math.isfinite, losses))
        results = on_ranks(_try_skipping, answer, losses)
        situation = f"With the losses {losses[0]:g} and {losses[1]:g}"
        require(results[0] == results[1], f"{situation}, the ranks disagree. Share the verdict.")
        require(
            results[0] == right,
            f"{situation}, both ranks should return {right}. Reduce a flag of 0 or 1 for which inf "
            "counts too, and not the loss: finite losses can overflow in a sum, and MAX can "
            "drop a NaN.",
        )


def _try_agreeing(answer: Answer, names: list[str], origins: tuple[str | None, ...]) -> Any:
    return answer(names, origins[dist.get_rank()])


@CHECKS.add(
    Exercise("agreed_origin", "An agreed switch", points=2, minutes=8),
    "A name cannot be all-reduced, but its position in `names` can, as a tensor on `device`.",
    "Take the minimum over the ranks. A rank without an origin needs a position that never wins, "
    "such as len(names).",
)
def agreed_origin(answer: Answer) -> None:
    forbid(answer, "Guard")
    names = ["stem", "loud", "quiet", "head"]
    for origins, right, why in (
        ((None, None), None, "No rank has found one."),
        (("loud", "loud"), "loud", "Both have found the same."),
        (("quiet", "loud"), "loud", "The earlier layer counts."),
        (("stem", "head"), "stem", "Earlier means earlier in `names`."),
        ((None, "head"), "head", "A rank without an origin must not win."),
        (("stem", None), "stem", "The first layer has the position 0, which is not None."),
    ):
        results = on_ranks(_try_agreeing, answer, names, origins)
        require(
            results == [right, right],
            f"For the origins {origins}, both ranks should return {right!r}. Rank 0 returned "
            f"{results[0]!r}, and rank 1 {results[1]!r}. {why}",
        )
