"""16-bit weights: peak bytes a weight, the cost of an update, and whether small updates arrive.

python benchmarks/weights.py        # With torch-optimi and torchao, if they are installed
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from allocator import peak_bytes
from timing import Step, describe_machine, paired_ratios
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import AdamW, Optimizer
from waits import count_calls

import ampcourse
from ampcourse import MasterWeights
from ampcourse.planning.recipes import RECIPES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, WIDTH, RATE = 64, 256, 2e-5
BF16, OPTIMI = torch.bfloat16, "optimi, Kahan"
# Against optimi's time, for the ways without masters
MOST_TIME = 1.5


class Way(NamedTuple):
    make: Callable[..., Optimizer]  # It is given the weights, and maybe `foreach`.
    weights: torch.dtype = BF16
    most_bytes: float | None = None
    most_calls: int | None = None


def adamw(wrap: Callable[..., Optimizer] | None = None) -> Callable[..., Optimizer]:
    def make(weights: Iterable[nn.Parameter], foreach: bool | None = None) -> Optimizer:
        plain = AdamW(weights, RATE, weight_decay=0, foreach=foreach)
        return wrap(plain) if wrap else plain

    return make


def ways() -> dict[str, Way]:
    found = {
        "fp32 weights, autocast": Way(adamw(), torch.float32),
        "bf16 weights": Way(adamw()),
        "MasterWeights": Way(adamw(MasterWeights), most_calls=25),
        "KahanUpdates": Way(adamw(RECIPES["bf16-kahan"].wrap), BF16, 14.5, 456),
        "with bf16 state": Way(adamw(RECIPES["bf16-kahan-lean"].wrap), BF16, 10.5, 850),
        "StochasticUpdates": Way(adamw(RECIPES["bf16-stochastic"].wrap), BF16, 12.5, 456),
        "with bf16 state too": Way(adamw(RECIPES["bf16-stochastic-lean"].wrap), BF16, 8.5, 850),
    }
    same = {"lr": RATE, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    if find_spec("optimi"):
        found[OPTIMI] = Way(partial(import_module("optimi").AdamW, kahan_sum=True, **same))
    if find_spec("torchao"):
        theirs = partial(import_module("torchao.optim")._AdamW, bf16_stochastic_round=True, **same)
        found["torchao, stochastic"] = Way(lambda weights, foreach=None: theirs(weights))
    return found


def gpt2_weights(dtype: torch.dtype) -> list[nn.Parameter]:
    """The 76 tensors and 82 million weights of a GPT-2 with six layers."""
    width = 768
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*matrices, *((columns,) for _, columns in matrices), *[(width,)] * 4]
    shapes = [(50257, width), (1024, width), *block * 6, (width,), (width,)]
    return [nn.Parameter(torch.randn(shape, device=DEVICE).to(dtype) / 50) for shape in shapes]


def stack(way: Way) -> tuple[nn.Module, Optimizer]:
    layer = partial(nn.Linear, WIDTH, WIDTH, bias=False, device=DEVICE, dtype=way.weights)
    model = nn.Sequential(*(layer() for _ in range(LAYERS)))
    return model, way.make(model.parameters())


def bytes_a_weight(way: Way) -> float:
    def train() -> None:
        model, optimizer = stack(way)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, BF16):
                loss = model(torch.ones(2, WIDTH, device=DEVICE)).sum()
            loss.backward()
            optimizer.step()

    return peak_bytes(train, DEVICE) / (LAYERS * WIDTH**2)


def update_of(weights: list[nn.Parameter], optimizer: Optimizer) -> Step:
    gradients = {weight: torch.randn_like(weight) for weight in weights}

    def update() -> None:
        for weight, gradient in gradients.items():
            weight.grad = gradient
        optimizer.step()

    return update


def times_against_optimi(chosen: dict[str, Way], on_gpt2: bool) -> dict[str, float]:
    """Return each way's time for an update, relative to optimi's or else to the first way's."""

    def updates() -> dict[str, Step]:
        made = {}
        for name in sorted(chosen, key=lambda name: name != OPTIMI):
            way = chosen[name]
            weights = gpt2_weights(way.weights) if on_gpt2 else list(stack(way)[0].parameters())
            made[name] = update_of(weights, way.make(weights))
        return made

    return paired_ratios(updates, *((1, 5) if on_gpt2 else (3, 10)))[1]


def calls_on_gpt2(way: Way) -> int:
    """Count the operator calls of one update with `foreach`, which is torch's default on a GPU."""
    weights = gpt2_weights(way.weights)
    update = update_of(weights, way.make(weights, foreach=True))
    update()
    return count_calls(update)


def final_loss(way: Way) -> float:
    """Train a small MLP, and return its loss.

    At this rate most updates are smaller than half of a bf16 weight's gap.
    """
    torch.manual_seed(0)
    train_set, test_set = ampcourse.data.mnist()
    model = ampcourse.models.MLP((784, 128, 10)).to(DEVICE, way.weights)
    optimizer = way.make(model.parameters())

    def loss_on(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, BF16):
            return cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))

    with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
        for batch in ampcourse.data.batches(train_set, 64, steps=1000):
            optimizer.zero_grad()
            loss_on(*batch).backward()
            optimizer.step()
        return loss_on(*test_set[:]).item()


def main() -> int:
    chosen, holds = ways(), True
    print(f"AdamW on {LAYERS} layers of width {WIDTH}. {describe_machine()}\n")
    # Torchao compiles its step, so its calls cannot be counted, and each new shape takes long.
    eager = {name: way for name, way in chosen.items() if not name.startswith("torchao")}
    times = [times_against_optimi(chosen, False), times_against_optimi(eager, True)]
    print("| Way | Bytes a weight | Target | Time | On GPT-2 | Calls | Target | Loss |")
    print("|" + " --- |" * 8)
    for name, way in chosen.items():
        size, calls = bytes_a_weight(way), calls_on_gpt2(way) if name in eager else 0
        ratios = [each[name] for each in times if name in each]
        shown = [f"{each[name]:.2f}" if name in each else "" for each in times]
        row = [name, f"{size:.2f}", way.most_bytes, *shown, calls, way.most_calls]
        print("|", *(f"{cell or ''} |" for cell in row), f"{final_loss(way):.3f} |")
        holds &= size <= (way.most_bytes or size) and calls <= (way.most_calls or calls)
        if way.most_bytes and OPTIMI in chosen:
            holds &= max(ratios) <= MOST_TIME
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
