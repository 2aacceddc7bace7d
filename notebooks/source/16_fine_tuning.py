# %% [markdown]
# # 16. Fine-tuning
#
# Few people train a language model from nothing. Most download a **checkpoint**, a file of trained
# weights, and train it a little further on a text of their own. That is called **fine-tuning**.
#
# It changes one thing for us. Until now, every new model started out in fp32. A checkpoint comes in
# the type that somebody else chose. This lesson shows what goes wrong then, what the popular
# libraries do and do not do about it, and how to fine-tune with most of the weights in 16 bits or
# even in 4. It takes about an hour.

# %% tags=["setup"]
import copy
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import ampcourse
from ampcourse import plots
from ampcourse.course import check, choose_device, hint
from ampcourse.models import SmallGPT

USE_GPU = True  # False uses the CPU even if you have a GPU
device = choose_device(USE_GPU)  # on the CPU, 16-bit arithmetic then works as on a GPU

# %% [markdown]
# ## The usual recipe, and a surprise
#
# Our model is lesson 13's small GPT, which predicts the next character of a text. It was trained on
# Python's language reference. We want it to write weather forecasts instead, so we make some up.

# %%
dice = random.Random(0)
forecasts = ""
for _ in range(700):
    day = dice.choice(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"])
    sky = dice.choice(["sunny", "cloudy", "rainy", "foggy", "windy", "stormy"])
    place = dice.choice(["north", "south", "east", "west"])
    forecasts += f"On {day} it will be {sky} in the {place}, at {dice.randint(1, 30)} degrees.\n"

train_set, test_set = ampcourse.data.text_windows(forecasts)
print(forecasts[:250], "...")

# %% [markdown]
# Large models are usually published in bf16, which halves the download. We do the same with ours.
# `load_model` then behaves like `from_pretrained` in Hugging Face's transformers library, from
# version 5 on: unless you ask for a type, you get the one that is in the checkpoint.

# %%
checkpoint = SmallGPT.pretrained().bfloat16().state_dict()


def load_model(dtype: torch.dtype | None = None) -> SmallGPT:
    model = SmallGPT()
    model.load_state_dict(copy.deepcopy(checkpoint), assign=True)  # assign keeps the stored type
    return model.to(device=device, dtype=dtype)


def write(model: SmallGPT) -> str:
    torch.manual_seed(0)
    start = ampcourse.data.encode("On Monday it ")[None].to(device)
    with torch.autocast(device.type, torch.bfloat16):
        tokens = model.generate(start, 90, temperature=0.5)
    return ampcourse.data.decode(tokens[0])


print(write(load_model()))

# %% [markdown]
# It knows nothing about the weather yet. Here is the training loop. It is lesson 6's: autocast
# around the forward pass, and a scaler that is on only for fp16. With bf16 it uses the same
# types as `TrainingArguments(bf16=True)` does in transformers.


# %%
def loss_of(model: nn.Module, tokens: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens).flatten(0, 1), following.flatten())


def tune(model: nn.Module, lr: float, compute: torch.dtype = torch.bfloat16) -> list[float]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=lr)
    scaler = torch.amp.GradScaler(device.type, enabled=compute == torch.float16)
    losses = []
    for tokens, following in ampcourse.data.batches(train_set, 4, steps=60, device=device):
        optimizer.zero_grad()
        with torch.autocast(device.type, compute):
            loss = loss_of(model, tokens, following)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def score(model: nn.Module) -> float:
    """The loss on unseen forecasts. We compute it in fp32, so that only the weights matter."""
    tokens, following = test_set[:]
    return loss_of(copy.deepcopy(model).float(), tokens.to(device), following.to(device)).item()


# %% [markdown]
# Fine-tuning uses a small learning rate, so that the model does not forget what it knows. We take
# 5e-5, which is the default in transformers.
#
# We tune twice, both times with bf16 autocast. The first model is loaded as it comes. For the
# second we ask for fp32. That brings back none of the digits that the checkpoint dropped, so the
# two start from exactly the same numbers.
#
# **Predict:** will the two runs differ?

# %%
as_it_comes = load_model()
in_fp32 = load_model(torch.float32)
curves = {
    "loaded in fp32": tune(in_fp32, lr=5e-5),
    "loaded as it comes": tune(as_it_comes, lr=5e-5),
}

untuned = score(load_model())
print(f"before tuning:      {untuned:.2f}")
print(f"loaded as it comes: {score(as_it_comes):.2f}")
print(f"loaded in fp32:     {score(in_fp32):.2f}")

assert 0 < untuned - score(as_it_comes) < 0.25 * (untuned - score(in_fp32))
plots.loss_curves(curves, "The same checkpoint, both times with bf16 autocast", smooth=10)

# %% [markdown]
# The model that was loaded as it comes makes less than a quarter of the progress. There is no
# error, no warning and no NaN, and its loss does fall a little. Without the second run, you would
# blame the data or the learning rate.
#
# ## Autocast adds no master copy
#
# Recall lesson 7's two choices. The *compute type* is the one in which the layers multiply. The
# *storage type* is the one in which the weights are kept from step to step. Autocast sets the
# compute type and leaves the storage type alone.
#
# So autocast never made master weights for us. The model's own weights were the masters, because
# they happened to be fp32. This time they are not.

# %%
assert as_it_comes.head.weight.dtype == as_it_comes.head.weight.grad.dtype == torch.bfloat16
assert in_fp32.head.weight.dtype == in_fp32.head.weight.grad.dtype == torch.float32
plots.flow(
    {
        "Loaded in fp32": [
            ("stored weight", "fp32"),
            ("autocast's copy", "bf16"),
            ("matrix product", "bf16"),
            ("gradient, Adam's state", "fp32"),
            ("weight + update", "fp32"),
        ],
        "Loaded as it comes": [
            ("stored weight", "bf16"),
            ("no copy is needed", "bf16"),
            ("matrix product", "bf16"),
            ("gradient, Adam's state", "bf16"),
            ("weight + update", "bf16"),
        ],
    },
    "One step with bf16 autocast",
)

# %% [markdown]
# The harm is done in the last box. Adam moves a weight by about the learning rate in each step, or
# by less. An update is lost if it is smaller than half the gap to the next bf16 value. With bf16's
# 7 mantissa bits, the gap above 1/64 is 1/64 / 128. So from there upwards, half a gap is at least
# 6e-5, which is more than our 5e-5.
#
# If that is the cause, only the weights below about 1/64 can have moved. Let us take the weights of
# the model's two blocks, and sort them by size.


# %%
def block_weights(model: SmallGPT) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.blocks.parameters())


before = block_weights(load_model())
moved = {
    "loaded in fp32": block_weights(in_fp32) != before,
    "loaded as it comes": block_weights(as_it_comes) != before,
}

moved_by_size = {}
for name, has_moved in moved.items():
    print(f"{name}: {1 - has_moved.float().mean():.0%} of the weights are just as they were")
    moved_by_size[name] = {}
    for exponent in range(-10, 0):
        low = 2.0**exponent
        of_this_size = (before.abs() >= low) & (before.abs() < 2 * low)
        moved_by_size[name][1.5 * low] = 100 * has_moved[of_this_size].float().mean().item()

assert moved["loaded in fp32"].float().mean() > 0.99
assert moved["loaded as it comes"].float().mean() < 0.1
assert moved["loaded as it comes"][before.abs() >= 1 / 64].float().mean() < 0.01
assert moved["loaded as it comes"][before.abs() < 1 / 64].float().mean() > 0.9
plots.lines(
    moved_by_size,
    "Which weights moved in 60 steps",
    xlabel="size of the weight",
    ylabel="% that moved",
    logx=True,
)

# %% [markdown]
# The curve drops just where we expected it to, and more than nine weights in ten never moved. These
# are lesson 4's lost updates. Fine-tuning invites them, because its learning rates are so small.
#
# ## An error that does you a favour
#
# Suppose that your GPU is a T4, which has no fast bf16. It seems natural to load the model in fp16
# and to train it with fp16 autocast and a scaler, which is `fp16=True` in transformers. After all,
# fp16 has three more mantissa bits than bf16.

# %%
complaint = ""
try:
    tune(load_model(torch.float16), lr=5e-5, compute=torch.float16)
except ValueError as error:
    complaint = str(error)
print("ValueError:", complaint)

assert "Attempting to unscale FP16 gradients" in complaint

# %% [markdown]
# It stops in the first step. A gradient always has the type of its weight, so these gradients are
# fp16. The scaler has made them large so that they do not underflow, and now it has to divide them
# by the scale again. In an fp16 tensor the small ones would underflow after all, so it refuses.
#
# Removing the scaler would silence the error and leave its cause: there are no fp32 weights. The
# cure is the same as before.

# %%
for_a_t4 = load_model(torch.float32)
tune(for_a_t4, lr=5e-5, compute=torch.float16)
print(f"stored in fp32, computed in fp16: {score(for_a_t4):.2f}")

assert abs(score(for_a_t4) - score(in_fp32)) < 0.15

# %% [markdown]
# ## What the libraries do
#
# In a real project, a library often runs the loop, and you give it one setting for the precision.
# transformers has `TrainingArguments(bf16=True)`, Accelerate has
# `Accelerator(mixed_precision="bf16")`, and Lightning has `Trainer(precision="bf16-mixed")`. On one
# GPU, all their settings are of three kinds. (Sharding, in the next lesson, has rules of its own.)
#
# | Kind | transformers and Accelerate | Lightning | What the library does |
# | --- | --- | --- | --- |
# | Plain | `"no"` | `"32-true"` | It runs the model as it finds it. |
# | Mixed | `"bf16"`, `"fp16"` | `"bf16-mixed"`, `"16-mixed"` | It runs the loop of our `tune`, with that type as `compute`. |
# | True | | `"bf16-true"`, `"16-true"` | It calls `model.to(...)` with that type, and then runs it as a plain one. |
#
# In Lightning's names, 16 means fp16. Notice that **no setting converts the weights to fp32**, not
# even the one called `"32-true"`. Whether you have masters is decided earlier, in the line that
# loads the model.
#
# The error that we met is about fp16 gradients alone. If you give a scaler bf16 weights, as
# `fp16=True` does with a bf16 checkpoint, a GPU stops with
# [another message](https://github.com/pytorch/pytorch/issues/127176), which ends in
# `not implemented for 'BFloat16'`. The cure is again fp32 weights.

# %% [markdown] exercise="framework_types"
# Work out what a run really does. You get one of the table's eight settings, and the type in which
# the model was loaded: fp32, bf16 or fp16. All other settings are at their defaults. Return three
# answers:
#
# 1. the type in which the weights are stored during training,
# 2. the type in which the linear layers multiply,
# 3. whether the run stops with "Attempting to unscale FP16 gradients".
#
# Our very first run was `framework_types("bf16", torch.bfloat16)`, which gives
# `(torch.bfloat16, torch.bfloat16, False)`.


# %% answer="framework_types"
def framework_types(setting: str, loaded: torch.dtype) -> tuple[torch.dtype, torch.dtype, bool]:
    """Return (storage type, compute type, the scaler refuses fp16 gradients)."""
    # BEGIN SOLUTION
    converts_to = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
    storage = converts_to.get(setting, loaded)
    if setting in ("bf16", "bf16-mixed"):
        return storage, torch.bfloat16, False
    if setting in ("fp16", "16-mixed"):
        return storage, torch.float16, storage == torch.float16
    return storage, storage, False
    # END SOLUTION


# %%
check("framework_types")

# %% [markdown]
# ## Only what trains needs fp32
#
# Loading everything in fp32 is safe, and it is expensive. A weight that trains takes 16 bytes: 4
# for itself, 4 for its gradient and 8 for Adam's two averages. For a model of 7 billion weights,
# that is 112 GB before the first activation.
#
# But we need not train every weight. A weight with `requires_grad=False` is called **frozen**. It
# has no gradient and no optimizer state. It also has no updates to lose, so 16 bits are enough for
# it, and it takes 2 bytes. The rest of this lesson follows from one rule:
#
# > Store what trains in fp32. Store what is frozen in as few bits as it can bear.

# %% [markdown] exercise="prepare_for_tuning"
# Apply the rule to a model, in place. `trained` lists the parameters that are to train, by the
# names that `model.named_parameters()` gives them. Make those fp32 and trainable. Freeze all
# others, and store them in `frozen_dtype`. The model may arrive in any type, and with anything
# frozen.
#
# `model.to(...)` is too blunt for this. Assign to a parameter's `.data` instead, which changes its
# type and keeps the parameter object. Take care of three things:
#
# - A weight that trains must not lose digits on the way.
# - Buffers, the model's tensors that are not parameters, stay as they are. In many language models
#   one of them holds the rotary frequencies of lesson 13.
# - Two layers may share one parameter, and they have to share it afterwards too.
#   `named_parameters()` lists it only once, under its first name.


# %% answer="prepare_for_tuning"
def prepare_for_tuning(model: nn.Module, trained: list[str], frozen_dtype: torch.dtype) -> None:
    """Make the named parameters trainable and fp32, and all others frozen and `frozen_dtype`."""
    # BEGIN SOLUTION
    for name, weight in model.named_parameters():
        trains = name in trained
        weight.requires_grad_(trains)
        weight.data = weight.data.to(torch.float32 if trains else frozen_dtype)
    # END SOLUTION


# %%
check("prepare_for_tuning")

# %% [markdown]
# A model that is prepared in this way has weights of two types. Run it under autocast, which brings
# the inputs of each matrix product to the same type.
#
# ## LoRA
#
# Which weights should train? The most popular answer is none of the old ones. **LoRA**, short for
# low-rank adaptation, freezes a linear layer's weight $W$ and learns a correction to it:
#
# $$W + \frac{\alpha}{r} \, B A$$
#
# $A$ and $B$ are two thin matrices, which together are called the **adapter**. $A$ has only $r$
# rows and $B$ only $r$ columns, and yet their product has the shape of $W$. The small number $r$ is
# the **rank**. If $W$ is 4096 x 4096 and the rank is 8, the adapter has 65,536 numbers where $W$
# has nearly 17 million. $\alpha$ (alpha) is a constant that sets how strongly the adapter counts.
#
# $B$ starts at zero, so the model starts exactly as the checkpoint left it. $A$ starts with random
# values. If both were zero, the gradient of each would be zero too, and nothing would ever move.
#
# The shortest way to try this is PyTorch's `parametrize`. It makes a layer work out its `weight`
# afresh at every use, by passing the stored one through a module of ours. We give an adapter to
# every linear layer in the model's two blocks. The frozen model, called the **base**, stays in
# bf16.


# %%
class AddAdapter(nn.Module):
    def __init__(self, outputs: int, inputs: int, rank: int = 4, alpha: float = 8) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.B = nn.Parameter(torch.zeros(outputs, rank))
        self.factor = alpha / rank

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight + self.factor * self.B @ self.A


def linear_layers(model: SmallGPT) -> list[nn.Linear]:
    return [layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]


def with_adapters(model: SmallGPT) -> SmallGPT:
    torch.manual_seed(0)
    model.requires_grad_(False)
    for layer in linear_layers(model):
        adapter = AddAdapter(layer.out_features, layer.in_features).to(device)
        # unsafe=True allows the sum to have another type than the stored weight.
        parametrize.register_parametrization(layer, "weight", adapter, unsafe=True)
    return model


# %% [markdown]
# Adapters start from nothing, so they are given a much higher learning rate than a whole model.

# %%
lora = with_adapters(load_model())
lora_losses = tune(lora, lr=3e-3)

trained_count = sum(weight.numel() for weight in lora.parameters() if weight.requires_grad)
base_count = sum(weight.numel() for weight in lora.parameters() if not weight.requires_grad)
print(f"{trained_count:,} weights trained, and {base_count:,} stayed frozen")
print(f"the loss went from {untuned:.2f} to {score(lora):.2f}\n")
print(write(lora))

assert score(lora) < 0.4 and trained_count < 0.08 * base_count
assert all((w.dtype == torch.float32) == w.requires_grad for w in lora.parameters())

# %% [markdown]
# Now it writes forecasts, and not one of the checkpoint's weights has changed. (Its loss is below
# that of our earlier runs because of the higher rate. This is no contest between the methods.)
#
# Our short version is wasteful, though. In every step it builds a matrix as large as $W$, and then
# a gradient of that size. Real LoRA layers avoid both. They send the input along two paths, and add
# the results.

# %%
plots.flow(
    {
        "The frozen path": [
            ("x: 4096 numbers", "bf16"),
            ("times W", "bf16"),
            ("4096 numbers", "bf16"),
        ],
        "The adapter's path, whose result is added": [
            ("x: 4096 numbers", "fp32"),
            ("times A", "fp32"),
            ("8 numbers", "fp32"),
            ("times B and alpha / rank", "fp32"),
            ("4096 numbers", "fp32"),
        ],
    },
    "One token in a LoRA layer of rank 8, without autocast",
)

# %% [markdown] exercise="LoraLinear"
# Write that layer. It wraps `base`, an `nn.Linear` of any floating-point type that may have a bias.
# Recall that its weight has the shape (outputs, inputs), and that it computes `x @ W.T`.
#
# - Keep the layer as `self.base`. Freeze it, and leave its type alone.
# - `self.A` has the shape (rank, inputs) and starts with small random values, as in `AddAdapter`.
#   `self.B` has the shape (outputs, rank) and starts at zero. Both are fp32 parameters, on the
#   device of the base's weight.
# - The result is the base's output plus the adapter's, and has **the type of the base's output**.
#   The next layer of a bf16 model expects bf16.
# - Without autocast, `x` has the base's type, and the adapter's path computes in fp32. Under
#   autocast, leave the types of the products to autocast.
# - Never build a matrix of the size of $W$. `x` may have any number of dimensions before the last.


# %% answer="LoraLinear"
class LoraLinear(nn.Module):
    """A frozen linear layer with a trainable fp32 adapter beside it."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        # BEGIN SOLUTION
        self.base = base.requires_grad_(False)
        outputs, inputs = base.weight.shape
        place = base.weight.device
        self.A = nn.Parameter(torch.randn(rank, inputs, device=place) / inputs**0.5)
        self.B = nn.Parameter(torch.zeros(outputs, rank, device=place))
        self.factor = alpha / rank
        # END SOLUTION

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """What the base would give if its weight were W + alpha / rank * B @ A."""
        # BEGIN SOLUTION
        frozen = self.base(x)
        correction = x.float() @ self.A.T @ self.B.T
        return (frozen + self.factor * correction).to(frozen.dtype)
        # END SOLUTION


# %%
check("LoraLinear")

# %% [markdown]
# ## A base in four bits
#
# With LoRA, the frozen base takes most of the weights' memory: 14 GB for 7 billion weights. Nothing
# is ever added to those weights, so we can round them much harder, once, before training starts.
#
# Four bits can tell 16 values apart, which is too few for a whole matrix. So, as in lesson 11, we
# cut the weights into *blocks* and give each block a scale. (These are runs of 64 weights, and have
# nothing to do with the model's two blocks.) Here the scale is simply the block's *amax*, its
# largest magnitude. Dividing by it brings the block into the range from -1 to 1.
#
# Then we round each weight to the nearest of 16 **levels** in that range. We store only the number
# of its level, from 0 to 15, which is its **index**.
#
# Where should the levels lie? Trained weights roughly follow a bell curve, with many near zero and
# few far out. **NF4**, the 4-bit NormalFloat, takes its levels from the normal distribution, so
# they are close together near zero. It has no exponent and no mantissa. It is simply this table.

# %% tags=["nbval-check-output"]
NF4_LEVELS = ampcourse.nf4_values().to(device)
print(" ".join(f"{level:.2f}" for level in NF4_LEVELS.tolist()))

assert len(NF4_LEVELS) == 16 and NF4_LEVELS[7] == 0

# %% [markdown]
# Let us round our model's weights to it. For comparison we also round them to 16 evenly spaced
# levels from -1 to 1, and measure each error as a share of the weights' own size.

# %%
weights = torch.cat([layer.weight.detach().flatten() for layer in linear_layers(load_model())])
blocks = weights.float().view(-1, 64)
amax = blocks.abs().amax(dim=1, keepdim=True)
spacing = 2 / 15
candidates = {
    "NF4": ampcourse.quantise(weights, "nf4").elements,
    "evenly spaced": ((blocks / amax + 1) / spacing).round() * spacing - 1,
}

errors = {}
use_of_levels = {}
for name, rounded in candidates.items():
    errors[name] = ((rounded * amax - blocks).norm() / blocks.norm()).item()
    print(f"{name}: a relative error of {errors[name]:.1%}")
    levels, counts = rounded.unique(return_counts=True)
    shares = 100 * counts / counts.sum()
    use_of_levels[name] = dict(zip(levels.tolist(), shares.tolist(), strict=True))

assert 0.08 < errors["NF4"] < 0.1 and errors["NF4"] < 0.95 * errors["evenly spaced"]
assert max(use_of_levels["NF4"].values()) < max(use_of_levels["evenly spaced"].values())
plots.lines(
    use_of_levels, "How often each level is used", xlabel="level", ylabel="% of the weights"
)

# %% [markdown]
# Each dot is a level. NF4 shares the weights out more evenly among its levels, and its error is a
# little smaller. Still, an error of 9% is large. We will see in a moment what it costs.
#
# PyTorch's smallest ordinary type is the byte, `torch.uint8`, so two indices are **packed** into
# each: 16 times the first index, plus the second. With an fp32 scale for every 64 weights, that
# makes 4.5 bits a weight. Here is the way back, tried on one block that we wrote by hand.


# %% tags=["nbval-check-output"]
def from_nf4(packed: torch.Tensor, scales: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    indices = torch.stack([packed // 16, packed % 16], dim=1).view(-1, 64)
    return (levels[indices.long()] * scales[:, None]).flatten()


one_block = torch.tensor([16 * 15 + 0, 16 * 7 + 8] * 16, dtype=torch.uint8, device=device)
decoded = from_nf4(one_block, torch.tensor([0.5], device=device), NF4_LEVELS)
print(
    "the indices 15, 0, 7 and 8, with the scale 0.5:", [round(v, 2) for v in decoded[:4].tolist()]
)

assert decoded[:3].tolist() == [0.5, -0.5, 0]

# %% [markdown] exercise="to_nf4"
# Write the way there, without `ampcourse.quantise`. `weight` is fp32, bf16 or fp16, and its number
# of elements is a multiple of 64. Take them in the order of `weight.flatten()`, so a block may span
# several rows. `levels` holds the 16 levels in rising order, in fp32.
#
# Compute in fp32, and return two tensors of one dimension each: the packed indices as
# `torch.uint8`, and the scales in fp32. A block of zeros has the scale 0, and each of its weights
# gets the index of the level 0. Divide every other block by exactly its scale: that may be tiny, so
# an epsilon such as 1e-8 would spoil it.


# %% answer="to_nf4"
def to_nf4(weight: torch.Tensor, levels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (packed, scales): one byte for every 2 weights, and one amax for every 64."""
    # BEGIN SOLUTION
    blocks = weight.float().reshape(-1, 64)
    scales = blocks.abs().amax(dim=1)
    divisors = torch.where(scales > 0, scales, 1.0)
    scaled = (blocks / divisors[:, None]).flatten()
    indices = (scaled[:, None] - levels).abs().argmin(dim=1)
    packed = 16 * indices[0::2] + indices[1::2]
    return packed.to(torch.uint8), scales
    # END SOLUTION


# %%
check("to_nf4")

# %% [markdown]
# ## QLoRA
#
# LoRA on a base in NF4 is called **QLoRA**. It has three types at once. The base is *stored* in
# NF4. It *computes* in bf16: each layer decodes its weight just before the product, and drops the
# decoded copy afterwards. And the adapters are stored in fp32.
#
# We imitate it by decoding once and keeping the result, which gives the same numbers without the
# saving. As is usual, the embedding, the norms and the last layer stay in bf16.
#
# **Predict:** the base's weights now have an error of 9%. How much worse than LoRA does the run
# end?


# %%
def through_nf4(weight: torch.Tensor) -> torch.Tensor:
    return ampcourse.quantise(weight, "nf4").dequantise()


def load_in_nf4() -> SmallGPT:
    model = load_model()
    for layer in linear_layers(model):
        layer.weight.data = through_nf4(layer.weight)
    return model


qlora = with_adapters(load_in_nf4())
qlora_losses = tune(qlora, lr=3e-3)
print(f"base in bf16: from {untuned:.2f} to {score(lora):.2f}")
print(f"base in NF4:  from {score(load_in_nf4()):.2f} to {score(qlora):.2f}")

assert abs(score(qlora) - score(lora)) < 0.04
plots.loss_curves(
    {"LoRA": lora_losses, "QLoRA": qlora_losses}, "The base in bf16 and in NF4", smooth=5
)

# %% [markdown]
# On our easy text you can hardly tell them apart. The adapters train on top of the rounded base, so
# they can make up for some of its errors as they learn. Now let us count what each method has to
# keep, with the NF4 weights packed.

# %%
base_bytes = 2 * base_count
nf4_bytes = base_bytes - weights.nbytes + ampcourse.quantise(weights, "nf4").nbytes


def kilobytes(frozen_bytes: int, trained_weights: int) -> dict[str, float]:
    return {
        "frozen weights": frozen_bytes / 1000,
        "trained weights": 4 * trained_weights / 1000,
        "gradients": 4 * trained_weights / 1000,
        "Adam's state": 8 * trained_weights / 1000,
    }


memory = {
    "all weights, fp32": kilobytes(0, base_count),
    "LoRA": kilobytes(base_bytes, trained_count),
    "QLoRA": kilobytes(nf4_bytes, trained_count),
}

assert sum(memory["QLoRA"].values()) < sum(memory["LoRA"].values()) < 16 * base_count / 4000
plots.stacked_bars(
    memory, "Memory for tuning the small GPT, without activations", label="{:.0f} kB"
)

# %% [markdown]
# The wider a model is, the smaller the adapters' share. For 7 billion weights, the three bars would
# be 112 GB, a little over 14 GB, and 4 to 5 GB. Activations come on top in all three, because the
# backward pass still has to go through the frozen layers to reach the adapters.
#
# ## Merging
#
# When the tuning is over, the second path only costs time. So people **merge** the adapter: they
# work out $W + \frac{\alpha}{r} B A$ once, and store it as the weight of an ordinary layer. After
# QLoRA it seems natural to store that sum in NF4, as the base was.
#
# We try it on a gentler run, with a tenth of the learning rate. We chose that to bring the effect
# out, and we will come back to the stronger run.
#
# **Predict:** putting the base into NF4 hardly changed its loss. What will it cost to put the
# merged weights into NF4?


# %%
@torch.no_grad()
def merged(tuned: SmallGPT, into_nf4: bool) -> SmallGPT:
    model = load_model()
    for plain, adapted in zip(linear_layers(model), linear_layers(tuned), strict=True):
        total = adapted.weight  # parametrize works out the sum
        plain.weight.copy_(through_nf4(total) if into_nf4 else total)
    return model


gentle = with_adapters(load_in_nf4())
tune(gentle, lr=3e-4)
scores = {
    "NF4 base, before tuning": score(load_in_nf4()),
    "NF4 base and adapter": score(gentle),
    "merged into bf16": score(merged(gentle, into_nf4=False)),
    "merged into NF4": score(merged(gentle, into_nf4=True)),
}

learned = scores["NF4 base, before tuning"] - scores["NF4 base and adapter"]
assert abs(scores["NF4 base, before tuning"] - untuned) < 0.15
assert abs(scores["merged into bf16"] - scores["NF4 base and adapter"]) < 0.02
assert scores["merged into NF4"] - scores["NF4 base and adapter"] > 0.5 * learned > 0.4
plots.bars(scores, "Loss on unseen forecasts", label="{:.2f}")

# %% [markdown]
# The merge into NF4 throws away more than half of what the adapter learned. An error of 9% did no
# such harm before, so this must be something else.
#
# It is the lost update once more. Every weight of the base sits *exactly on a level*, and the
# adapter moves it only a little way towards the next. Rounding puts it back where it was. We can
# count how often that happens, in the gentle run and in the stronger one.


# %%
def levels_of(model: SmallGPT) -> torch.Tensor:
    flat = torch.cat([layer.weight.detach().flatten() for layer in linear_layers(model)])
    return ampcourse.quantise(flat, "nf4").elements


put_back = {}
harm = {}
for name, tuned in {"gentle": gentle, "stronger": qlora}.items():
    put_back[name] = (levels_of(tuned) == levels_of(load_in_nf4())).float().mean().item()
    harm[name] = score(merged(tuned, into_nf4=True)) - score(tuned)
    print(f"{name} run: {put_back[name]:.0%} keep their level, the loss rises by {harm[name]:.2f}")

assert put_back["gentle"] > 0.95 and put_back["stronger"] < 0.7
assert harm["stronger"] < 0.15 * harm["gentle"]

# %% [markdown]
# The stronger adapter moves many weights past the midpoint between two levels, and most of what it
# learned survives. So the harm depends on the size of the correction, and you cannot count on being
# lucky. **Merge into 16 bits or more**, or leave the adapter unmerged. Whichever you do, measure
# the loss of the very model that you are going to hand over.

# %% [markdown] exercise="merge_adapter"
# Write a merge that loses as little as it can. `weight` is the base's weight in any floating-point
# type; an NF4 base has been decoded already. `A` and `B` are the fp32 parameters of its adapter.
#
# - Compute the correction and the sum in fp32, and round only once, to `dtype`. The caller may have
#   autocast on, on any device.
# - Return a new tensor that needs no gradient, and leave the inputs as they are.
# - If the result holds an inf or a NaN, raise a `ValueError`. That can come from a run that went
#   wrong, or from a sum that does not fit into fp16.


# %% answer="merge_adapter"
def merge_adapter(
    weight: torch.Tensor, A: torch.Tensor, B: torch.Tensor, alpha: float, dtype: torch.dtype
) -> torch.Tensor:
    """Return weight + alpha / rank * B @ A in `dtype`. A has the shape (rank, inputs)."""
    # BEGIN SOLUTION
    rank = A.shape[0]
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        correction = alpha / rank * (B @ A)
        total = weight.float() + correction
    result = total.to(dtype)
    if not result.isfinite().all():
        raise ValueError(f"The merged weight is not finite in {dtype}.")
    return result
    # END SOLUTION


# %%
check("merge_adapter")

# %% [markdown]
# ## Extra: a real model
#
# This optional cell repeats the lesson on SmolLM2, a published model of 135 million weights, with
# transformers and with peft, Hugging Face's library for adapters. It shows the type in which the
# model arrives, counts the updates that its last block loses in one step, and then trains and
# merges adapters. To be quick, it only learns one sentence by heart.
#
# If peft stops with "Found an incompatible version of torchao", an old torchao is installed beside
# it, as has been reported for Colab. We do not need torchao, and from version 0.22 on peft only
# warns. So run `%pip install --upgrade peft` in a new cell, and restart the kernel.

# %% tags=["extra"]
RUN_EXTRA = False  # True needs transformers 5, peft and a download of 270 MB
if RUN_EXTRA:
    ampcourse.course.require_libraries("transformers", "peft")
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    SMOL = "HuggingFaceTB/SmolLM2-135M"
    sentence = "On Monday it will be foggy in the north, at 7 degrees."
    ids = AutoTokenizer.from_pretrained(SMOL)(sentence, return_tensors="pt").input_ids.to(device)

    def learn_sentence(model: nn.Module, lr: float, steps: int) -> None:
        optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], lr=lr)
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()

    @torch.no_grad()
    def sentence_loss(model: nn.Module) -> float:
        return model(ids, labels=ids).loss.item()

    smol = AutoModelForCausalLM.from_pretrained(SMOL).to(device)
    print("it arrives in", smol.dtype)
    assert smol.dtype == torch.bfloat16

    smol.requires_grad_(False)
    last_block = smol.model.layers[-1].requires_grad_(True)
    old = nn.utils.parameters_to_vector(last_block.parameters())
    learn_sentence(smol, lr=5e-5, steps=1)
    stuck = (nn.utils.parameters_to_vector(last_block.parameters()) == old).float().mean()
    print(f"one step at 5e-5 leaves {stuck:.0%} of the last block's weights as they were")
    assert stuck > 0.85

    first_loss = sentence_loss(smol)
    smol = get_peft_model(smol, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    smol.print_trainable_parameters()
    adapter_types = {weight.dtype for weight in smol.parameters() if weight.requires_grad}
    print("peft stores the adapters in", adapter_types)
    assert adapter_types == {torch.float32}

    learn_sentence(smol, lr=2e-3, steps=4)
    tuned_loss = sentence_loss(smol)
    merged_loss = sentence_loss(smol.merge_and_unload())
    print(f"loss: {first_loss:.2f} at first, {tuned_loss:.2f} tuned, {merged_loss:.2f} merged")
    assert abs(merged_loss - tuned_loss) < 0.25 * (first_loss - tuned_loss)

# %% [markdown]
# ## Recap
#
# - A checkpoint brings its own type. Autocast, and every library setting that turns it on, adds no
#   master copy. With bf16 weights and a small learning rate, most updates are silently lost.
# - "Attempting to unscale FP16 gradients" means that a weight which trains is stored in fp16.
# - Store what trains in fp32. Frozen weights can stay in 16 bits, as in LoRA, or go down to 4, as
#   in QLoRA.
# - A merge is one more update, and rounding can lose it too. Merge into 16 bits or more.
#
# **In a real project:**
#
# - Before you train, print `{w.dtype for w in model.parameters() if w.requires_grad}`. Do not wait
#   for an error. Even fp16 weights raise none if the optimizer has `fused=True` and you do not
#   clip, because that optimizer unscales the gradients itself.
# - Before you choose fp16, run `ampcourse.audit(model, lambda model: loss_of(model, tokens,
#   following), "fp16")` on a batch. It says whether the checkpoint overflows, and which layers to
#   keep in fp32. In `Trainer` or Lightning, the `GuardCallback` of `ampcourse.integrations`
#   promotes such layers while the training runs.
# - To tune all weights, load with `from_pretrained(name, dtype=torch.float32)`, and set `bf16=True`
#   or `precision="bf16-mixed"`.
# - For LoRA, load in bf16 and call peft's `get_peft_model(model, LoraConfig(...))`, which makes the
#   adapters fp32. Lightning's `"bf16-true"` would convert them to bf16 with everything else.
# - For QLoRA, pass `quantization_config=BitsAndBytesConfig(load_in_4bit=True,
#   bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)` to `from_pretrained`. Spell
#   out the last two: their defaults are another 4-bit format and fp32.
# - With a quantised base and `bf16=True`, TRL's `SFTTrainer` converts the adapters to bf16, as of
#   its release 1.21. Their small updates can then be lost, so print the types after you have made
#   the trainer.
# - peft's `merge_and_unload()` on a 4-bit model rounds the sum to 4 bits again. Instead, save the
#   adapter, load the 4-bit base afresh, and decode it with `base.dequantize()`. Then put the
#   adapter on it with `PeftModel.from_pretrained`, and merge.
# - If all weights have to train and fp32 does not fit, use lesson 7's `ampcourse.KahanUpdates` or
#   `StochasticUpdates`.
#
# **Our helpers** are in the manual: [Before you rent a GPU](manual/planning.md) and
# [Mixed precision in your own loop](manual/library.md).
#
# **Further reading:** the papers on [LoRA](https://arxiv.org/abs/2106.09685) and on
# [QLoRA](https://arxiv.org/abs/2305.14314), which introduced NF4, and peft's
# [troubleshooting guide](https://huggingface.co/docs/peft/developer_guides/troubleshooting).
#
# **Next:** [17. Sharding](17_sharding.ipynb), for when the fp32 weights have to be shared out among
# several GPUs.
