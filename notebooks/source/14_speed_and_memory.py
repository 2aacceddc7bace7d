# %% [markdown]
# # 14. Speed and memory
#
# Before you rent a GPU, you want two answers: how much faster will 16 bits be, and will the model
# fit? Both can be worked out on a laptop, by counting operations and bytes. This lesson takes about
# an hour.
#
# The emulation has a GPU's arithmetic but not its speed. So every GPU time here is either a
# published measurement, with its source, or a prediction that says so. If you have a GPU, you will
# measure it too.

# %% tags=["setup"]
import copy
import os
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ampcourse
from ampcourse import plots
from ampcourse.course import check, choose_device, hint, peak_memory, require_answers
from ampcourse.models import SmallGPT

USE_GPU = True  # False uses the CPU even if you have a GPU
device = choose_device(USE_GPU)  # on the CPU, 16-bit arithmetic then works as on a GPU
os.environ["KINETO_LOG_LEVEL"] = "6"  # keeps the profiler's own log out of the notebook

# %% [markdown]
# ## A speed-up that does not come
#
# By its data sheet, NVIDIA's H100 multiplies fp8 matrices twice as fast as bf16 ones. NVIDIA has
# also [published](https://github.com/ai-dynamo/aiconfigurator) how long a linear layer really takes
# on it, for thousands of shapes. We quote those in which the input and the weight are square. They
# were timed in vLLM 0.24, a program that runs language models. The fp8 layer gets a bf16 input, and
# has to convert it first.
#
# **Predict:** how much faster is fp8 at a side of 8,192? And at a side of 1,024?

# %%
square_microseconds = {
    "bf16": {32: 2.6, 128: 2.8, 512: 3.7, 1024: 6.2, 2048: 23.9, 4096: 166, 8192: 1542},
    "fp8": {32: 5.3, 128: 6.1, 512: 10.1, 1024: 14.8, 2048: 30.0, 4096: 154, 8192: 836},
}
for side in (1024, 8192):
    speed_up = square_microseconds["bf16"][side] / square_microseconds["fp8"][side]
    print(f"a side of {side}: fp8 is {speed_up:.2f} times as fast")

plots.lines(
    square_microseconds,
    "A product of two square matrices on an H100 (NVIDIA's measurements)",
    xlabel="side",
    ylabel="microseconds",
    logx=True,
    logy=True,
)

# %% [markdown]
# The large product gains almost what the data sheet promises. But at a side of 1,024, fp8 is less
# than half as fast as bf16. Stranger still, a side of 128 takes hardly longer than a side of 32,
# although it is 64 times the arithmetic.
#
# Every operation on a GPU has three costs, and the largest one sets its time:
#
# 1. **Arithmetic**: the multiplications and additions.
# 2. **Memory traffic**: reading the inputs from the GPU's memory, and writing the result.
# 3. **Overhead**: the time that it takes to start the operation at all.
#
# Fewer bits cut the first a lot, the second in proportion, and the third not at all. We will count
# each of them. But first we need to be able to time anything, which is harder than it looks.
#
# ## Timing a step
#
# Here is a step of lesson 13's GPT, timed twelve times on your own machine, in plain fp32.

# %%
train_set, test_set = ampcourse.data.text_windows()
tokens, targets = next(ampcourse.data.batches(train_set, 32, steps=1, device=device))


def new_training(depth: int = 2) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = SmallGPT(depth=depth).to(device)
    return model, torch.optim.AdamW(model.parameters())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, bf16: bool) -> torch.Tensor:
    optimizer.zero_grad()
    with torch.autocast(device.type, dtype=torch.bfloat16, enabled=bf16):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    optimizer.step()
    return loss.detach()


# %%
timed_model, timed_optimizer = new_training()
step_times = {}
for number in range(1, 13):
    started = time.perf_counter()
    train_step(timed_model, timed_optimizer, bf16=False).item()
    step_times[f"step {number}"] = 1000 * (time.perf_counter() - started)

plots.bars(step_times, f"The same fp32 step on this {device.type.upper()}", label="{:.1f} ms")

# %% [markdown]
# The work is the same each time, and the times are not. The first steps are usually slow, because
# they reserve memory and load code. Later steps are disturbed by whatever else the machine does.
#
# On a GPU there is a worse trap. A line such as `y = a @ b` does not compute anything. It puts a
# *kernel*, a small program for the GPU, into a queue, and returns at once. The GPU works through
# that queue while Python runs on.

# %%
plots.flow(
    {
        "What Python does": [
            ("queues kernel 1", ""),
            ("queues kernel 2", ""),
            ("queues kernel 3", ""),
            ("runs its next lines", ""),
            ("runs its next lines", ""),
        ],
        "What the GPU does meanwhile": [
            ("finishes earlier work", ""),
            ("finishes earlier work", ""),
            ("runs kernel 1", ""),
            ("runs kernel 2", ""),
            ("runs kernel 3", ""),
        ],
    },
    "Python runs ahead of the GPU",
)

# %% [markdown]
# `torch.cuda.synchronize()` waits until the queue is empty. So does `.item()`, since it needs the
# value, and that is why our timing loop called it.

# %% [markdown] exercise="honest_timer"
# Write a timer that none of this can fool. `work()` queues the work, `wait()` returns when the
# queue is empty, and `clock()` gives the time in seconds. The check passes a simulated GPU with all
# the bad habits of a real one:
#
# - It may still be busy with somebody else's work when your timer starts.
# - Its first `warmup` calls of `work` are slow, and say nothing about the later ones.
# - Among the `repeats` calls after those, one may take 25 times as long as the rest.
#
# Call `work` exactly `warmup + repeats` times. Return the time of a typical later call: as many of
# them should be faster than your result as are slower.


# %% answer="honest_timer"
def honest_timer(
    work: Callable[[], object],
    wait: Callable[[], object],
    clock: Callable[[], float],
    warmup: int = 3,
    repeats: int = 9,
) -> float:
    """The number of seconds that the device typically needs for one call of `work`."""
    # BEGIN SOLUTION
    for _ in range(warmup):
        work()
    seconds = []
    for _ in range(repeats):
        wait()
        start = clock()
        work()
        wait()
        seconds.append(clock() - start)
    return statistics.median(seconds)
    # END SOLUTION


# %%
check("honest_timer")

# %% [markdown]
# Now let your timer make the opening chart for your own machine. It doubles the side until a
# product takes 10 ms. On a GPU it times each type. On a CPU it times only fp32, because the
# emulation's speed says nothing about 16 bits.


# %% tags=["use"]
def own_times(dtype: torch.dtype, precision: str = "highest") -> dict[int, float]:
    torch.set_float32_matmul_precision(precision)  # "high" allows TF32
    wait = torch.get_device_module(device).synchronize
    microseconds = {}
    for side in (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192):
        square = torch.randn(side, side, device=device, dtype=dtype)
        product = partial(torch.mm, square, square)
        microseconds[side] = 1e6 * honest_timer(product, wait, time.perf_counter)
        if microseconds[side] > 10_000:
            break
    torch.set_float32_matmul_precision("highest")
    return microseconds


require_answers("honest_timer")
own = {"fp32": own_times(torch.float32)}
if device.type == "cuda":
    own["TF32, if this GPU has it"] = own_times(torch.float32, "high")
    own["fp16"] = own_times(torch.float16)
    own["bf16"] = own_times(torch.bfloat16)

plots.lines(
    own,
    f"A product of two square matrices on this {device.type.upper()}",
    xlabel="side",
    ylabel="microseconds",
    logx=True,
    logy=True,
)

# %% [markdown]
# Look for the same two parts as in the H100's curve. On the left it is flat, where starting a
# product takes longer than computing it. On the right, twice the side takes about eight times as
# long.

# %% [markdown]
# ## Counting the arithmetic
#
# One multiplication or one addition is a floating-point operation, or **FLOP**. Multiply an m-by-k
# matrix by a k-by-n matrix. Each of the m · n results takes k multiplications and k additions,
# which makes **2 m k n** FLOPs.
#
# A linear layer is such a product, with one row for each token. So its forward pass takes 2 FLOPs
# for each weight and each token. PyTorch's `FlopCounterMode` counts them for us, and for the
# backward pass too.


# %%
def linear_flops(counter: FlopCounterMode) -> int:
    """Only those of plain matrix products, which PyTorch calls mm."""
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


counted_model, _ = new_training()
with FlopCounterMode(display=False) as forward_counter:
    total = counted_model(tokens).sum()
with FlopCounterMode(display=False) as backward_counter:
    total.backward()

forward_flops = linear_flops(forward_counter)
backward_flops = linear_flops(backward_counter)
weight_count = sum(weight.numel() for weight in counted_model.parameters())
per_weight_and_token = (forward_flops + backward_flops) / (weight_count * tokens.numel())
print(f"forward: {forward_flops:,}   backward: {backward_flops:,}")
print(f"for each weight and token: {per_weight_and_token:.1f}")

assert backward_flops == 2 * forward_flops and 5.5 < per_weight_and_token < 6

# %% [markdown]
# The backward pass takes twice as many, because for each layer it has two products of that size.
# One gives the gradient of its weight. The other gives that of its input, for the layers before it.
#
# That is the well-known rule of thumb: **a step takes 6 FLOPs for each weight and token**. We got a
# little less, because the embedding only looks rows up and the norms have no matrix. The rule also
# leaves out attention's own products, which matter once the context is long.

# %% [markdown] exercise="step_flops"
# Count the FLOPs of one training step on `token_count` tokens, without running the model. Count
# only the matrix products of its `nn.Linear` layers, at any depth, and leave out the biases.
#
# In fine-tuning, many weights are *frozen*: their `requires_grad` is False, and their gradient is
# never computed. Assume that the gradient of every layer's input is still needed.


# %% answer="step_flops"
def step_flops(model: nn.Module, token_count: int) -> int:
    """The FLOPs of all linear layers in one forward and one backward pass."""
    # BEGIN SOLUTION
    flops = 0
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            products = 3 if layer.weight.requires_grad else 2
            flops += products * 2 * token_count * layer.weight.numel()
    return flops
    # END SOLUTION


# %%
check("step_flops")

# %% [markdown]
# ## What a GPU can do
#
# A GPU's data sheet gives its **peak**, the most FLOPs that it can do in a second, for each format.
# These are for the server versions, called SXM, of the [A100](https://www.nvidia.com/en-us/data-center/a100/) and the
# [H100](https://glennklockwood.com/garden/processors/h100), in units of 10¹² FLOPs a second.
#
# | Card | fp32 | TF32 | bf16 or fp16 | fp8 |
# | --- | --- | --- | --- | --- |
# | A100 | 19.5 | 156 | 312 | |
# | H100 | 67 | 495 | 989 | 1,979 |
#
# You met TF32 in lesson 7: the tensors stay fp32, and the tensor cores round them to 10 mantissa
# bits as they multiply. So ask what a speed-up was measured against. bf16 has 15 or 16 times the
# peak of fp32, but only twice that of TF32.
#
# How much of the peak does a real training get? That share is called its **MFU**, for model FLOPs
# utilisation. Sebastian Raschka
# [published](https://github.com/rasbt/LLMs-from-scratch/tree/main/ch05/10_llm-training-speed) the
# speed of one GPT on an A100, as he added one improvement after another. We build a model with the
# same linear layers on the **meta** device, where tensors have a shape and a type but no memory.
# Your function then turns his tokens a second into FLOPs a second.
#
# **Predict:** what share of the bf16 peak does his fastest run reach: 90%, 60% or 30%?

# %% tags=["use"]
require_answers("step_flops")
tokens_per_second = {
    "fp32": 12_526,
    "TF32": 27_648,
    "bf16 weights, fused AdamW": 45_486,
    "PyTorch's own norms and attention": 91_901,
    "torch.compile": 112_046,
    "50,304 kinds of token, not 50,257": 127_345,
    "a larger batch": 142_156,
}
with torch.device("meta"):
    his_model = SmallGPT(width=768, depth=12, heads=12)
    his_model.head = nn.Linear(768, 50_257)

utilisation = {}
for name, count in tokens_per_second.items():
    utilisation[name] = step_flops(his_model, count) / 312e12

assert 0.3 < utilisation["a larger batch"] < 0.36
plots.bars(utilisation, "The share of an A100's bf16 peak, step by step", label="{:.0%}")

# %% [markdown]
# He reaches about a third, or a little more if you count attention's own products too. The switch
# to bf16 is only the beginning. The later steps change no number's type, and together they triple
# the speed.
#
# One of them even adds work. 50,304 is a multiple of 64, and tensor cores work fastest on sides
# that are multiples of a power of two. So people *pad* a vocabulary with tokens that never occur.
# Most of the other gains come from the two costs that we have not counted yet.
#
# ## Counting the bytes
#
# The data sheet has a second number, the **bandwidth**: an H100 can move 3,350 GB a second to or
# from its memory. An operation has to read its inputs and write its result, however little it does
# with them.
#
# So what matters is how many FLOPs an operation does for each byte that it moves. That is its
# **arithmetic intensity**. Here are three operations of a large language model, all in bf16.

# %%
WIDTH = 4096
# Each has its FLOPs, and the number of values that it reads and writes.
operations = {
    "adding two tensors": (WIDTH * WIDTH, 3 * WIDTH * WIDTH),
    "a linear layer on 1 token": (2 * WIDTH * WIDTH, WIDTH + WIDTH * WIDTH + WIDTH),
    "a linear layer on 4,096 tokens": (2 * WIDTH**3, 3 * WIDTH * WIDTH),
}
intensities = {}
for name, (flops, values) in operations.items():
    intensities[name] = flops / (2 * values)  # a bf16 value has 2 bytes
    print(f"{name:31} {intensities[name]:8.2f} FLOPs a byte")

# %% [markdown]
# With one FLOP a byte, the H100 can do no more than 3.35 · 10¹² FLOPs a second, because the bytes
# do not arrive any faster. With a thousand, the peak is the limit. Drawn for all intensities, the
# two limits look like a roof, which gives this picture its name: the **roofline**.

# %%
PEAK = {"fp32": 67e12, "TF32": 495e12, "bf16": 989e12}
BANDWIDTH = 3350e9


def most_teraflops(intensity: float, peak: float) -> float:
    return min(peak, intensity * BANDWIDTH) / 1e12


rooflines = {}
for name, peak in PEAK.items():
    rooflines[name] = {}
    for power in range(-14, 64):
        rooflines[name][2 ** (power / 4)] = most_teraflops(2 ** (power / 4), peak)
on_the_roof = {}
for name, intensity in intensities.items():
    on_the_roof[name] = (intensity, most_teraflops(intensity, PEAK["bf16"]))

assert round(PEAK["fp32"] / BANDWIDTH) == 20 and round(PEAK["bf16"] / BANDWIDTH) == 295
plots.lines(
    rooflines,
    "The roofline of an H100, from its data sheet",
    xlabel="FLOPs for each byte moved",
    ylabel="10¹² FLOPs a second, at most",
    logx=True,
    logy=True,
    marks=on_the_roof,
)

# %% [markdown]
# Under a flat part, an operation is **compute-bound**. In bf16 that takes 295 FLOPs a byte, which
# only large matrix products reach. Under the slope, it is **memory-bound**.
#
# Below 20 FLOPs a byte, all three lines are one, so tensor cores do not help. 16 bits still halve
# the bytes, so the operation runs twice as fast at best. This is where additions, norms, activation
# functions and the optimizer's update are, and also a model that writes one token at a time.
#
# Between 20 and 295, plain fp32 has reached its flat part while bf16 is still on the slope. There
# the tensor cores do help, though by less than their peak suggests. A step has operations in all
# three of these ranges.
#
# ## Counting the overhead
#
# The third cost does not depend on a tensor's size at all. Starting a kernel takes Python and
# PyTorch some microseconds. If the GPU finishes each kernel sooner than that, it spends its time
# waiting for the next one.
#
# PyTorch's *profiler* records every operation of a step. We let it count them, with and without
# autocast.


# %%
def profile_step(bf16: bool) -> torch.profiler.profile:
    model, optimizer = new_training()
    train_step(model, optimizer, bf16)  # warm up
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_step(model, optimizer, bf16)
    return profile


def calls_in(profile: torch.profiler.profile, operation: str) -> int:
    return sum(row.count for row in profile.key_averages() if row.key == f"aten::{operation}")


fp32_profile = profile_step(bf16=False)
bf16_profile = profile_step(bf16=True)
for operation in ("mm", "mul", "copy_"):
    without = calls_in(fp32_profile, operation)
    with_autocast = calls_in(bf16_profile, operation)
    print(f"{operation:6} {without:4} calls in fp32, {with_autocast:4} with autocast")

assert calls_in(bf16_profile, "copy_") > calls_in(fp32_profile, "copy_") + 30
assert calls_in(bf16_profile, "mm") == calls_in(fp32_profile, "mm")

# %% [markdown]
# The products are the same ones, and every cast between fp32 and bf16 is a further `copy_`. So
# for a model as small as ours, autocast can make a step on a GPU *slower*.
#
# That explains the left of the opening chart. A small product takes 2.6 microseconds whatever its
# size, and the fp8 layer has the conversion of its input to start as well. (NVIDIA's test starts
# its kernels without Python, whose own time would come on top.) The cures are a larger batch, or
# fewer kernels: `torch.compile` and `AdamW(fused=True)` join, or *fuse*, many small ones into a
# few.
#
# The profiler also says where the time went. This is the fp32 step on your own machine. On a GPU
# these are the times to *start* the kernels, and `ProfilerActivity.CUDA` would add their own.

# %%
rows = sorted(fp32_profile.key_averages(), key=lambda row: row.self_cpu_time_total, reverse=True)
slowest = {}
for row in rows[:6]:
    slowest[row.key.removeprefix("aten::")] = row.self_cpu_time_total / 1000
plots.bars(slowest, "The costliest operations", label="{:.1f} ms")

# %% [markdown] exercise="roofline_seconds"
# Put the three costs together, and predict the time of one product of an m-by-k and a k-by-n
# matrix. It reads each input once and writes the result once, all in `dtype`, whose size in bytes
# is `dtype.itemsize`. `peak` is in FLOPs a second, `bandwidth` in bytes a second, and `overhead` in
# seconds.
#
# A GPU computes, moves data and receives the next kernel all at the same time, so the three costs
# overlap.


# %% answer="roofline_seconds"
def roofline_seconds(
    m: int, k: int, n: int, dtype: torch.dtype, peak: float, bandwidth: float, overhead: float
) -> float:
    """The least time that the product can take, in a long row of such products."""
    # BEGIN SOLUTION
    arithmetic = 2 * m * k * n / peak
    traffic = (m * k + k * n + m * n) * dtype.itemsize / bandwidth
    return max(arithmetic, traffic, overhead)
    # END SOLUTION


# %%
check("roofline_seconds")

# %% [markdown]
# Can so short a formula predict a real GPU? NVIDIA's measurements include a bf16 layer with 4,096
# inputs and outputs, for different numbers of tokens. Here they are beside your predictions.

# %% tags=["use"]
require_answers("roofline_seconds")
measured = {1: 15.1, 4: 15.4, 16: 15.5, 64: 14.8, 256: 19.6, 1024: 43.1, 4096: 166, 16_384: 740}
predicted = {}
for count in measured:
    seconds = roofline_seconds(count, 4096, 4096, torch.bfloat16, PEAK["bf16"], BANDWIDTH, 2.6e-6)
    predicted[count] = 1e6 * seconds
factors = [measured[count] / predicted[count] for count in measured]
print(f"the GPU takes {min(factors):.1f} to {max(factors):.1f} times as long as you predict")

assert min(factors) > 1 and max(factors) < 2
plots.lines(
    {"your roofline": predicted, "measured by NVIDIA": measured},
    "A linear layer of 4,096 by 4,096 on an H100",
    xlabel="tokens",
    ylabel="microseconds",
    logx=True,
    logy=True,
)

# %% [markdown]
# The GPU never beats your prediction, and is always within a factor of two of it. The bend is in
# the right place too. Up to about 256 tokens the time goes into reading the weight, so further
# tokens are almost free. That is why a server answers many users in one batch.

# %% [markdown]
# ## Do not make Python wait
#
# The queue hides the overhead: while the GPU works on a large product, Python is already queueing
# the next kernels. But whenever Python needs a *value* from the GPU, it has to wait until the queue
# is empty. Then the GPU stands idle while Python fills it again. Such a wait is called a **sync**,
# and harmless-looking lines cause one:
#
# | This waits | Because |
# | --- | --- |
# | `loss.item()`, `float(loss)`, `print(loss)`, `x.tolist()`, `x.cpu()` | Python gets the values. |
# | `if loss.isfinite():` | `if` needs True or False. |
# | `x[mask]`, `x.nonzero()` | The result's shape depends on the values. |
# | `scaler.step(optimizer)`, unless the optimizer is fused | It has to know whether to skip. |
#
# Arithmetic on tensors, `torch.where` and `torch.stack` do not wait. The faster 16 bits make a
# step, the larger the share of it that a sync costs.

# %% [markdown] exercise="quiet_steps"
# Call `step(batch)` for each batch. It returns the loss as a bf16 tensor of shape `()`, which may
# be inf or NaN. Return two Python numbers: the mean of the finite losses, and how many were not
# finite. At least one is finite. `batches` may be a generator, which has no `len`.
#
# Do not wait for the device until the last step has been queued. There may be hundreds of steps,
# and bf16 is too coarse for their sum or their mean.


# %% answer="quiet_steps"
def quiet_steps(step: Callable[[object], torch.Tensor], batches: Iterable) -> tuple[float, int]:
    """Return (the mean of the finite losses, the number of others), with no sync between steps."""
    # BEGIN SOLUTION
    losses = torch.stack([step(batch) for batch in batches]).float()
    is_finite = losses.isfinite()
    return losses[is_finite].mean().item(), int((~is_finite).sum())
    # END SOLUTION


# %%
check("quiet_steps")

# %% [markdown]
# ## Trading time for memory
#
# Now the second question: will it fit? With AdamW, each fp32 weight costs 16 bytes: 4 for itself, 4
# for its gradient, and 8 for Adam's two moments. Autocast changes none of that. It shrinks only the
# activations, which every block keeps from its forward pass until its backward pass.
#
# **Activation checkpointing** keeps only each block's *input*. When the backward pass reaches the
# block, it runs the block's forward pass again to get the rest. (It has nothing to do with the
# checkpoints that you save to a file.) PyTorch's `checkpoint(function, *arguments)` does that for
# one call.
#
# **Predict:** with six blocks, what share of the activations is left when the memory is fullest?


# %%
class Recomputed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *arguments: object) -> torch.Tensor:
        return checkpoint(self.block, *arguments, use_reentrant=False)


def six_blocks(recompute: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    model, optimizer = new_training(depth=6)
    if recompute:
        model.blocks = nn.ModuleList(Recomputed(block) for block in model.blocks)
    return model, optimizer


def memory_of(bf16: bool, recompute: bool) -> dict[str, float]:
    model, optimizer = six_blocks(recompute)
    return peak_memory(lambda: train_step(model, optimizer, bf16), model, optimizer)


memory = {
    "fp32": memory_of(bf16=False, recompute=False),
    "bf16 autocast": memory_of(bf16=True, recompute=False),
    "and checkpointing": memory_of(bf16=True, recompute=True),
}

assert memory["bf16 autocast"]["activations"] < 0.75 * memory["fp32"]["activations"]
assert (
    0.18
    < memory["and checkpointing"]["activations"] / memory["bf16 autocast"]["activations"]
    < 0.33
)
plots.stacked_bars(memory, "The peak of one step, with six blocks", label="{:.0f} MB")

# %% [markdown]
# About a quarter: the six inputs, and the activations of the one block that is being recomputed.
# The gradients hardly show, because at the peak the backward pass has only just begun to make them.
#
# The result is the same, and the price is arithmetic.


# %%
def flops_and_gradient(recompute: bool) -> tuple[int, torch.Tensor]:
    model, optimizer = six_blocks(recompute)
    with FlopCounterMode(display=False) as counter:
        train_step(model, optimizer, bf16=False)
    return linear_flops(counter), model.embed.weight.grad


plain_flops, plain_gradient = flops_and_gradient(recompute=False)
recomputed_flops, recomputed_gradient = flops_and_gradient(recompute=True)
print(f"{recomputed_flops / plain_flops:.2f} times the FLOPs")
print("the same gradient:", torch.allclose(plain_gradient, recomputed_gradient, atol=1e-7))

assert 1.15 < recomputed_flops / plain_flops < 4 / 3
assert torch.allclose(plain_gradient, recomputed_gradient, atol=1e-7)

# %% [markdown]
# A whole second forward pass would turn 6 FLOPs into 8, a third more. PyTorch stops recomputing a
# block as soon as it has all that the backward pass needs, so the price is lower.
#
# ## Will a 7B model fit?
#
# "7B" means seven billion weights. On the meta device, a laptop can build such a model.

# %%
with torch.device("meta"):
    large_model = SmallGPT(width=4096, depth=35, heads=32)
billions = sum(weight.numel() for weight in large_model.parameters()) / 1e9
print(f"{billions:.2f} billion weights")

assert 7 < billions < 7.1

# %% [markdown] exercise="training_bytes"
# Estimate the memory for training a `SmallGPT` with AdamW, on `token_count` tokens a step. Count
# the four parts of the last chart, as if they were all there at once.
#
# - The model may mix types and have frozen parameters. Whatever PyTorch keeps for a parameter is in
#   that parameter's own type.
# - `block_bytes` is all that one of `model.blocks` keeps for one token, and `input_bytes` is its
#   input alone. Other layers' activations do not count.
# - With checkpointing, take the worst moment of the backward pass: no stored input has been freed
#   yet, and a block that runs again needs its whole `block_bytes` afresh.
#
# The model may be on the meta device, so do not run it.


# %% answer="training_bytes"
def training_bytes(
    model: SmallGPT, token_count: int, block_bytes: int, input_bytes: int, checkpointing: bool
) -> int:
    """The bytes of the weights, the gradients, Adam's state and the activations together."""
    # BEGIN SOLUTION
    total = 0
    for weight in model.parameters():
        copies = 4 if weight.requires_grad else 1
        total += copies * weight.numel() * weight.element_size()
    depth = len(model.blocks)
    per_token = depth * input_bytes + block_bytes if checkpointing else depth * block_bytes
    return total + token_count * per_token
    # END SOLUTION


# %%
check("training_bytes")

# %% [markdown]
# Now use it on the 7B model, with 4,096 tokens a step and a card of 80 GB. A block's activations
# grow in proportion to the tokens and the width, so we scale up those that we measured above.
#
# **Predict:** does the usual recipe, with fp32 weights and bf16 autocast, fit? Does checkpointing
# save it?


# %% tags=["use"]
def budget(dtype: torch.dtype, trained_blocks: int, checkpointing: bool) -> dict[str, float]:
    model = copy.deepcopy(large_model).to(dtype)
    model.blocks[: len(model.blocks) - trained_blocks].requires_grad_(False)
    small_block = 1e6 * memory["bf16 autocast"]["activations"] / 6 / tokens.numel()  # of 6 blocks
    block_bytes = round(small_block * 4096 / 64)  # by the two widths
    input_bytes = 4096 * dtype.itemsize
    lasting = training_bytes(model, 0, block_bytes, input_bytes, checkpointing)
    whole = training_bytes(model, 4096, block_bytes, input_bytes, checkpointing)
    return {"weights, gradients and state": lasting / 1e9, "activations": (whole - lasting) / 1e9}


require_answers("training_bytes")
budgets = {
    "fp32 weights, autocast": budget(torch.float32, 35, checkpointing=False),
    "and checkpointing": budget(torch.float32, 35, checkpointing=True),
    "and everything stored in bf16": budget(torch.bfloat16, 35, checkpointing=True),
    "and all blocks but one frozen": budget(torch.bfloat16, 1, checkpointing=True),
}

assert [sum(parts.values()) < 80 for parts in budgets.values()] == [False, False, True, True]
plots.stacked_bars(budgets, "Training a 7B model: your estimate", label="{:.0f} GB", limit=80)

# %% [markdown]
# It does not fit, with or without checkpointing: 16 bytes a weight are 113 GB before the first
# token. In the small model the activations were everything, and here they are the lesser part.
#
# The third bar seems to leave plenty of room. But your budget counts only four things, and a card
# has to hold everything. `ampcourse.estimate_memory` runs a whole step on tensors that have a shape
# and no memory, and follows every one of them. The next cell compares its estimate with your
# third bar. The line marks what an "80 GB" card really offers, which is about 85 billion bytes.

# %% tags=["use"]
require_answers("training_bytes")
yours = sum(budget(torch.bfloat16, 35, checkpointing=True).values())

saving_model = copy.deepcopy(large_model)
saving_model.blocks = nn.ModuleList(Recomputed(block) for block in saving_model.blocks)
many_tokens = torch.zeros(64, 64, dtype=torch.long)
estimates = ampcourse.estimate_memory(
    saving_model, lambda model: model(many_tokens).mean(), recipes="bf16-true", for_gpu="h100"
)
estimate = estimates["bf16-true"]
same_parts = estimate.weights + estimate.gradients + estimate.optimizer + estimate.activations
comparison = {
    "your budget": yours,
    "the same four parts, counted": same_parts / 1e9,
    "all tensors, at their peak": estimate.peak / 1e9,
    "what the card needs": estimate.needed / 1e9,
}

assert abs(yours / (same_parts / 1e9) - 1) < 0.03
assert 0.9 < (estimate.peak - same_parts) / estimate.weights < 1.1
assert estimate.fits and 80e9 < estimate.needed < 85e9
bars = {name: {"memory": size} for name, size in comparison.items()}
plots.stacked_bars(bars, "The 7B model in bf16, with checkpointing", label="{:.0f} GB", limit=85)

# %% [markdown]
# Your four parts are right. But on a GPU, AdamW updates all weights at once, and for that it briefly
# needs one more copy of them. On top of that, PyTorch's allocator loses some memory between its
# blocks, and CUDA takes some for itself. The last bar adds 17% and 0.6 GB for those two, which is
# enough for the peaks that others have published. So this run only just fits.
#
# A fused AdamW needs no such copy. To see in the notebook what that saves, give `estimate_memory`
# the argument `optimizer=lambda weights: torch.optim.AdamW(weights, fused=True)`.
#
# The run has a second problem: lesson 7 showed that weights stored in bf16 lose their updates. Most of
# the lessons that follow are ways to shrink these bars without harming the training. Lesson 16
# freezes the weights, lesson 17 spreads them over several GPUs, and lesson 18 shrinks Adam's state.
#
# Here are the budget and the roofline side by side. Can you fit the 7B model on one card and still
# keep its layers compute-bound? What does it take for the 30B one? The explorer counts only your
# four parts, so leave some room.

# %%
with torch.device("meta"):
    sizes = {
        "7B": large_model,
        "1B": SmallGPT(width=2048, depth=20, heads=16),
        "30B": SmallGPT(width=7168, depth=48, heads=56),
    }
cards = {"H100, 80 GB": (80, 989e12, 3350e9), "A100, 80 GB": (80, 312e12, 2039e9)}
for_each_feature = 1e6 * memory["bf16 autocast"]["activations"] / 6 / tokens.numel() / 64
plots.explore_budget(sizes, cards, for_each_feature)

# %% [markdown]
# ## Recap
#
# - Time a GPU after a warm-up, wait before each reading of the clock, and take the median.
# - An operation is limited by arithmetic, by memory traffic or by overhead. 16 bits gain a lot on
#   the first, at most a factor of two on the second, and nothing on the third.
# - A step takes about 6 FLOPs for each weight and token. Divide by the peak, and you know what
#   share of the GPU you are using.
# - Each value that Python reads from the GPU is a sync.
# - AdamW on fp32 weights takes 16 bytes a weight. Checkpointing shrinks only the activations.
#
# **In a real project:**
#
# - Time with `torch.utils.benchmark.Timer`, which warms up and waits for you. Compare bf16 with
#   TF32, which `torch.set_float32_matmul_precision("high")` turns on.
# - If 16 bits gain nothing, double the batch. If the step then takes no longer, overhead is the
#   limit.
# - `torch.cuda.set_sync_debug_mode("warn")` reports most syncs, and
#   `torch.cuda.max_memory_allocated()` gives the real peak.
# - In transformers, checkpointing is `TrainingArguments(activation_checkpointing=True)`. In older
#   releases that argument is `gradient_checkpointing`.
# - For a Hugging Face model, `ampcourse fit NAME --gpu t4 --length 512` prints the recipes that fit
#   and the largest batch of each. `ampcourse.estimate_memory` takes any model.
#
# **Our helpers** are in the manual: [Before you rent a GPU](manual/planning.md).
#
# **Further reading:** NVIDIA's
# [GPU Performance Background](https://docs.nvidia.com/deeplearning/performance/dl-performance-gpu-background/index.html)
# explains the three limits, and [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174)
# is the paper on checkpointing. PyTorch has a
# [tuning guide](https://docs.pytorch.org/tutorials/recipes/recipes/tuning_guide.html).
#
# **Next:** [15. The edges of autocast](15_autocast_edges.ipynb), on where it does not do what you
# expect.
