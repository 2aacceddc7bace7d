"""Checks and hints for lesson 14."""

import itertools
import math
import statistics
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tuple,
    expect,
    forbid,
    require,
    seeds,
)
from ampcourse.models import SmallGPT

CHECKS = Checks(also_on_a_gpu=True)

_QUEUEING_SECONDS = 1e-5


class _SimulatedGpu:
    """A queue with a clock of its own. Each call of `work` takes the next of the durations."""

    def __init__(self, durations: Iterable[float], busy_for: float = 0.0) -> None:
        self.durations = itertools.cycle(durations)
        self.now, self.calls, self.readings = 100.0, 0, 0
        self.idle_at = self.now + busy_for

    def work(self) -> None:
        self.calls += 1
        self.idle_at = max(self.idle_at, self.now) + next(self.durations)
        self.now += _QUEUEING_SECONDS

    def wait(self) -> None:
        self.now = max(self.now, self.idle_at)

    def clock(self) -> float:
        self.readings += 1
        return self.now


@CHECKS.add(
    Exercise("honest_timer", "An honest timer", points=2, minutes=8),
    "Two loops: one that only calls `work`, and one that collects a time for each call. "
    "`statistics.median` takes the list.",
    "For each timed call: wait, read the clock, work, wait, read the clock.",
)
def honest_timer(answer: Answer) -> None:
    forbid(answer, "Timer")

    def timed(gpu: _SimulatedGpu, warmup: int, repeats: int) -> float:
        seconds = as_number(answer(gpu.work, gpu.wait, gpu.clock, warmup, repeats))
        require(gpu.readings, "Read the time from `clock()`. The simulated GPU has its own.")
        require(
            gpu.calls == warmup + repeats,
            f"With warmup={warmup} and repeats={repeats}, `work` should be called "
            f"{warmup + repeats} times, but you called it {gpu.calls} times.",
        )
        return seconds

    seconds = timed(_SimulatedGpu([0.02]), 3, 9)
    require(seconds >= 0, "Your time is negative. Subtract the start from the end.")
    require(
        seconds > 100 * _QUEUEING_SECONDS,
        "The work takes 0.02 s, and you measured only the time to queue it. Call `wait()` before "
        "you read the clock at the end.",
    )
    problem = f"Every call takes 0.02 s, and you measured {seconds:.3g} s."
    mistakes = {"That is the sum of all calls.": 0.18, "Return seconds, not milliseconds.": 20}
    expect(seconds, 0.02, problem, mistakes, "Read the clock anew for each call.", rtol=1e-3)

    for warmup in (0, 2):
        expect(
            timed(_SimulatedGpu([0.02], busy_for=1.0), warmup, 1),
            0.02,
            "The GPU was still busy with earlier work when your clock started, and you timed that "
            "too. Call `wait()` before you read the clock at the start.",
            rtol=1e-3,
        )
    expect(
        timed(_SimulatedGpu([0.9, 0.5, 0.3, 0.2, 0.02, 0.02, 0.02]), 4, 3),
        0.02,
        "The first calls are slow, and they show in your result. Leave the warm-up out of it.",
        rtol=1e-3,
    )
    noisy = [0.021, 0.5, 0.012, 0.024, 0.020, 0.022, 0.019]
    seconds = timed(_SimulatedGpu(noisy), 0, len(noisy))
    mistakes = {
        "That is the mean, which one disturbed call spoils.": statistics.mean(noisy),
        "That is the luckiest call, not a typical one.": min(noisy),
        "That is the middle of the unsorted list.": noisy[3],
    }
    problem = f"The calls took {noisy} s, and you returned {seconds:.3g}."
    expect(seconds, statistics.median(noisy), problem, mistakes, "Return their median.", rtol=1e-3)


@CHECKS.add(
    Exercise("step_flops", "Count a step's operations", points=2, minutes=8),
    "`model.modules()` gives every layer at any depth. Pick those that are an `nn.Linear`.",
    "One product takes 2 * token_count * in_features * out_features. A layer has three of them, or "
    "two if its weight is frozen.",
)
def step_flops(answer: Answer) -> None:
    forbid(answer, "FlopCounterMode")
    layer = nn.Linear(5, 7, bias=False)
    product = 2 * 10 * 5 * 7
    flops = as_number(answer(nn.Sequential(layer), 10))
    mistakes = {
        "That is the forward pass alone.": product,
        "There are three products: one forward and two backward.": 2 * product,
        "A multiplication and an addition are two FLOPs.": 3 * product / 2,
        "Every token goes through the layer.": 3 * product / 10,
    }
    problem = f"A Linear(5, 7) on 10 tokens takes {3 * product} FLOPs, and you counted {flops:.0f}."
    expect(flops, 3 * product, problem, mistakes)

    layer.requires_grad_(False)
    flops = as_number(answer(nn.Sequential(layer), 10))
    passes_back = "It still runs forward, and still passes the gradient back to its input."
    mistakes = {
        "Its weight's gradient is not computed.": 3 * product,
        "It still passes the gradient back to its input.": product,
        passes_back: 0,
    }
    problem = f"Frozen, that layer takes {2 * product} FLOPs, and you counted {flops:.0f}."
    expect(flops, 2 * product, problem, mistakes)

    gpt = SmallGPT(width=16, depth=3, heads=2)
    gpt.head = nn.Linear(16, 96)
    in_linear_layers = 3 * 12 * 16 * 16 + 16 * 96
    mistakes = {
        "The layers inside the blocks are missing: use `model.modules()`.": 6 * 16 * 96 * 24,
        "Leave out the biases.": 6 * (in_linear_layers + 96) * 24,
    }
    otherwise = "Count the weights of linear layers only, without the embedding and the norms."
    flops = as_number(answer(gpt, 24))
    expect(flops, 6 * in_linear_layers * 24, "A GPT's count is wrong.", mistakes, otherwise)

    gpt.blocks[1].requires_grad_(False)
    gpt.head.weight = gpt.embed.weight.requires_grad_(False)
    expect(
        as_number(answer(gpt, 24)),
        (6 * in_linear_layers - 2 * (12 * 16 * 16 + 16 * 96)) * 24,
        "The count is wrong for a GPT with one frozen block, whose head shares the frozen "
        "embedding's weight but trains its bias. Go through the linear layers, and ask each one's "
        "weight whether it is frozen.",
    )


@CHECKS.add(
    Exercise("roofline_seconds", "A roofline predictor", points=2, minutes=8),
    "Work out two times: the FLOPs divided by the peak, and the bytes divided by the bandwidth.",
    "The three matrices have m * k, k * n and m * n values. Since the costs overlap, the largest "
    "of the two times and the overhead is the answer.",
)
def roofline_seconds(answer: Answer) -> None:
    cases = {
        "arithmetic": (3000, 5000, 4000, torch.bfloat16, 312e12, 2039e9, 1e-5),
        "memory traffic": (60, 9000, 3000, torch.bfloat16, 312e12, 2039e9, 5e-6),
        "memory traffic in fp32": (8000, 10, 5000, torch.float32, 65e12, 320e9, 1e-5),
        "overhead": (64, 32, 96, torch.float16, 125e12, 900e9, 8e-6),
    }
    for limit, case in cases.items():
        m, k, n, dtype, peak, bandwidth, overhead = case
        flops, values = 2 * m * k * n, m * k + k * n + m * n
        per_value = dtype.itemsize / bandwidth
        arithmetic, traffic = flops / peak, values * per_value
        mistakes = {
            "No product is quicker than starting it.": max(arithmetic, traffic),
            "An fp32 value takes 4 bytes.": 2 * traffic / dtype.itemsize,
            "The costs overlap, so do not add them.": arithmetic + traffic + overhead,
            "The overhead overlaps with the work too.": max(arithmetic, traffic) + overhead,
            "The slowest of the three sets the time.": min(arithmetic, traffic, overhead),
            "Each term is a multiplication and an addition: 2 m k n.": arithmetic / 2,
            "A value takes `dtype.itemsize` bytes.": traffic / dtype.itemsize,
            "The result has to be written too.": (m * k + k * n) * per_value,
        }
        seconds, right = as_number(answer(*case)), max(arithmetic, traffic, overhead)
        problem = (
            f"With m={m}, k={k} and n={n}, the limit is {limit}, at {right:.4g} s. You predicted "
            f"{seconds:.4g} s."
        )
        otherwise = (
            f"The product takes {flops:,} FLOPs and moves {values * dtype.itemsize:,} bytes. Only "
            "the largest of the three times counts."
        )
        expect(seconds, right, problem, mistakes, otherwise)


class _Syncs(TorchFunctionMode):
    """Notes the calls that would make Python wait for a GPU."""

    _READS = frozenset(
        """item tolist cpu numpy nonzero masked_select unique equal allclose is_nonzero __array__
        __bool__ __float__ __int__ __index__ __repr__ __format__ __contains__""".split()  # noqa: SIM905
    )

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self._READS:
            self.found.append(name)
        elif name == "to" and any(isinstance(a, str) for a in (*args, *kwargs.values())):
            self.found.append("cpu")
        elif name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool:
            self.found.append("mask")
        elif name in ("tensor", "as_tensor") and args and _is_list_of_tensors(args[0]):
            self.found.append("list")
        return func(*args, **kwargs)


def _is_list_of_tensors(value: object) -> bool:
    return isinstance(value, list | tuple) and any(map(torch.is_tensor, value))


_SYNC_NAMES = {
    "__bool__": "an `if` on a tensor",
    "__float__": "`float()`, or a function of `math`",
    "__int__": "`int()`",
    "__repr__": "printing a tensor",
    "__format__": "printing a tensor",
    "mask": "indexing with a mask",
    "list": "`torch.tensor([...])`, which reads each value. `torch.stack` does not",
}


@CHECKS.add(
    Exercise("quiet_steps", "A loop that does not wait", points=2, minutes=6),
    "In the loop, only collect the losses, as tensors. Do everything else after it.",
    "`torch.stack(losses).float()` makes one fp32 tensor of them, and `.isfinite()` tells the good "
    "ones from the others.",
)
def quiet_steps(answer: Answer) -> None:
    for number in seeds(3):
        losses = (2 + torch.rand((12, 12, 700)[number])).bfloat16()
        if number:
            losses[[3, 5, -1]] = torch.tensor([math.nan, math.inf, math.nan]).bfloat16()
        mean, others = _run_quietly(answer, list(losses.clone()))
        finite = losses[losses.isfinite()].double()
        require(math.isfinite(mean), f"Your mean is {mean}. Leave out both inf and NaN.")
        require(
            others == len(losses) - len(finite),
            f"{len(losses) - len(finite)} losses were inf or NaN, and you counted {others:g}. "
            "Return the mean first, and then the number of losses that were not finite.",
        )
        mistakes = {"Divide by the number of finite losses.": finite.sum() / len(losses)}
        problem = f"The mean of {len(finite)} losses is {finite.mean():.4f}, not {mean:.5g}."
        if math.isclose(mean, finite.mean(), rel_tol=0.05):
            otherwise = "Is the sum or the mean rounded in bf16? Convert the losses to fp32 first."
        else:
            otherwise = "Add up the finite losses and nothing else, and divide by their number."
        expect(mean, finite.mean(), problem, mistakes, otherwise, rtol=2e-5)


def _run_quietly(answer: Answer, losses: list[torch.Tensor]) -> tuple[float, float]:
    syncs, taken = _Syncs(), []

    def step(batch: int) -> torch.Tensor:
        if syncs.found:
            cause = _SYNC_NAMES.get(syncs.found[0], f"`.{syncs.found[0]}()`")
            require(False, f"Between two steps, you wait for the device through {cause}.")
        taken.append(batch)
        return losses[batch]

    with syncs:
        result = answer(step, iter(range(len(losses))))
    require(taken == list(range(len(losses))), "Call `step(batch)` once for each batch, in order.")
    mean, others = as_tuple(result, "mean", "number of others")
    require(
        not (torch.is_tensor(mean) or torch.is_tensor(others)),
        "Return Python numbers. After the last step, `.item()` is fine.",
    )
    return as_number(mean, "The mean"), as_number(others, "The number of others")


@CHECKS.add(
    Exercise("training_bytes", "Will a 7B model fit?", points=3, minutes=10),
    "A parameter takes `weight.numel() * weight.element_size()` bytes. `weight.requires_grad` says "
    "whether three more tensors of that size come with it.",
    "For each token, the activations are `depth * block_bytes`, or with checkpointing "
    "`depth * input_bytes + block_bytes`. The depth is `len(model.blocks)`.",
)
def training_bytes(answer: Answer) -> None:
    with torch.device("meta"):
        model = SmallGPT(width=256, depth=5, heads=4)
    count = sum(weight.numel() for weight in model.parameters())

    def estimate(tokens: int = 0, checkpointing: bool = False) -> float:
        return as_number(answer(model, tokens, 13_000, 1024, checkpointing))

    require(
        estimate(1) != estimate(),
        "Your result is the same for 0 tokens as for 1. `block_bytes` and `input_bytes` are for "
        "each token.",
    )
    mistakes = {
        "Adam keeps two moments for each weight.": 12 * count,
        "Adam's state is missing.": 8 * count,
        "That is a number of values, or the weights alone.": 4 * count,
    }
    problem = (
        f"With no tokens, an fp32 model takes 16 bytes a weight, so {16 * count:,} for this one. "
        f"You counted {estimate():,.0f}."
    )
    otherwise = "Count each of `model.parameters()` four times, and no activations without tokens."
    expect(estimate(), 16 * count, problem, mistakes, otherwise, rtol=0)

    model.bfloat16()
    problem = f"A bf16 model takes 8 bytes a weight, not {estimate() / count:.3g}."
    expect(estimate(), 8 * count, f"{problem} Go by each parameter's own type.", rtol=0)

    model.requires_grad_(False).head.float().requires_grad_(True)
    head = model.head.weight.numel()
    lasting = 2 * (count - head) + 16 * head
    mistakes = {
        "A frozen weight still takes its own bytes.": 16 * head,
        "A frozen weight has no gradient and no state.": 8 * (count - head) + 16 * head,
    }
    problem = "The bytes are wrong for a frozen bf16 model with a trained fp32 head."
    expect(estimate(), lasting, problem, mistakes, "Go by each parameter's own type.", rtol=0)

    for depth, tokens in ((5, 512), (3, 100)):
        model.blocks = model.blocks[:depth]
        lasting = round(estimate())
        mistakes = {
            "Every block keeps its own.": tokens * 13_000,
            "`block_bytes` includes the input.": tokens * depth * (13_000 + 1024),
        }
        problem = f"The activations of {depth} blocks are wrong without checkpointing."
        otherwise = "For each token, each of `model.blocks` keeps `block_bytes`."
        right = tokens * depth * 13_000
        expect(estimate(tokens) - lasting, right, problem, mistakes, otherwise, rtol=0)
        mistakes = {
            "The block that is being recomputed needs its `block_bytes`.": tokens * depth * 1024,
            "Every block keeps its input.": tokens * (1024 + 13_000),
            "Only one block at a time has all of its activations.": tokens * depth * 13_000,
        }
        problem = f"The activations of {depth} blocks are wrong with checkpointing."
        right = tokens * (depth * 1024 + 13_000)
        otherwise = (
            f"For each token, there are {depth} times `input_bytes`, and `block_bytes` once."
        )
        expect(estimate(tokens, True) - lasting, right, problem, mistakes, otherwise, rtol=0)
