"""The emulation against the GPU, operator by operator: refusals, types, overflow and values."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

import ampcourse
from ampcourse._containers import tensors_in
from ampcourse.emulation.dispatch import aten_operator, operators_with_kernel
from benchmarks.on_gpu import Check, Settings
from tests.emulation.autocast_calls import CALLS
from tests.emulation.summing_calls import LONG_SUMS, PRODUCTS

FP16, BF16 = torch.float16, torch.bfloat16
# Sums in another order, and a library's extra roundings, move a result by a few gaps.
GAPS_ALLOWED = 4
# Their results are right in several forms, such as with either sign. Only the types must agree.
_NOT_UNIQUE = (
    "svd",
    "qr",
    "geqrf",
    "linalg_eig",
    "linalg_eigh",
    "linalg_eigvals",
    "linalg_qr",
    "linalg_svd",
)
# CUDA's libraries lack bf16 for these.
_KNOWN_IN_BF16 = ("fft_", "stft")

Outcome = list[torch.Tensor] | Exception
Run = Callable[[str, torch.dtype], Any]


def difference(emulated: Outcome, real: Outcome, low: torch.dtype, values: bool = True) -> str:
    """What tells the two outcomes apart, or "" if nothing does."""
    if isinstance(emulated, Exception) or isinstance(real, Exception):
        if isinstance(emulated, Exception) and isinstance(real, Exception):
            return ""
        who, error = (
            ("the GPU", real) if isinstance(real, Exception) else ("the emulation", emulated)
        )
        return f"only {who} refuses it: {error}"
    ours, theirs = ([(t.dtype, tuple(t.shape)) for t in outcome] for outcome in (emulated, real))
    if ours != theirs:
        return f"the GPU gives {theirs}, and the emulation {ours}"
    for index, pair in enumerate(zip(emulated, real, strict=True)) if values else ():
        ours, theirs = (tensor.to(torch.complex128) for tensor in pair)
        if not torch.equal(is_finite := ours.isfinite(), theirs.isfinite()):
            return f"result {index} has inf or NaN in other places"
        if is_finite.any():
            error = (ours - theirs)[is_finite].abs().max()
            gap = torch.finfo(low).eps * theirs[is_finite].abs().max() + torch.finfo(low).tiny
            if error > GAPS_ALLOWED * gap:
                return f"result {index} is {error / gap:.1f} gaps of {low} away"
    return ""


def outcome_of(run: Run, device: str, low: torch.dtype) -> Outcome:
    torch.manual_seed(0)  # Inputs are drawn on the CPU, so that both devices get the same.
    try:
        with warnings.catch_warnings(action="ignore"):
            return [tensor.detach().cpu() for tensor in tensors_in([run(device, low)])]
    except (RuntimeError, AssertionError) as error:
        return error


def under_autocast(name: str, narrow_inputs: int, device: str, low: torch.dtype) -> Any:
    """Call the named operator under autocast.

    The first `narrow_inputs` inputs are in 16 bits, and the others in fp32.
    """
    types = itertools.chain([low] * narrow_inputs, itertools.repeat(torch.float32))

    def floats(*shape: int) -> torch.Tensor:
        # A square matrix has to be well-conditioned, and positive definite.
        values = 0.5 * torch.eye(4) + 0.1 if shape == (4, 4) else torch.rand(shape)
        return values.to(device, next(types))

    def indices(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.long, device=device)

    arguments = CALLS[name](floats, indices)
    with torch.autocast(device, low):
        result = aten_operator(name)(*arguments)
    # The others are only for the backward pass, and differ from kernel to kernel.
    return result[0] if name in ("_native_multi_head_attention", "linalg_lstsq") else result


def with_gradients(function: Any, shapes: Any, mean: float, device: str, low: torch.dtype) -> Any:
    inputs = [(mean + torch.randn(shape)).to(device, low).requires_grad_() for shape in shapes]
    result = function(*inputs)
    upstream = (mean + torch.randn(result.shape)).to(device, result.dtype)
    return result, torch.autograd.grad(result, inputs, upstream)


def recurrent(kind: type[nn.RNNBase], device: str, low: torch.dtype) -> Any:
    layer, steps = kind(8, 16).to(device), torch.randn(5, 4, 8).to(device)
    with torch.autocast(device, low):
        return layer(steps)


def overflowing_product(device: str, low: torch.dtype) -> Any:
    """Compute a product in which one row overflows, and another has only large partial sums."""
    left = torch.tensor([[200.0] * 64 + [-200.0] * 64, [200.0] * 128]).to(device, low)
    return left @ torch.full((128, 8), 200.0).to(device, low)


def runs() -> dict[str, Run]:
    listed = operators_with_kernel("AutocastCPU") | operators_with_kernel("AutocastCUDA")
    found: dict[str, Run] = {"overflowing product": overflowing_product}
    for name in sorted(listed & CALLS.keys()):
        if name not in ("_scaled_dot_product_flash_attention", "_grid_sampler_2d_cpu_fallback"):
            for label, count in (("fp32", 0), ("mixed", 1), ("16-bit", 99)):
                found[f"{name} on {label} inputs"] = partial(under_autocast, name, count)
    attention = nn.functional.scaled_dot_product_attention, *[(2, 3, 64, 16)] * 3
    for name, (function, *shapes) in (PRODUCTS | LONG_SUMS | {"attention": attention}).items():
        mean = 4 if name in LONG_SUMS else 0  # Terms of one sign are what makes a sum stall.
        found[f"{name} with gradients"] = partial(with_gradients, function, shapes, mean)
    return found | {kind.__name__: partial(recurrent, kind) for kind in (nn.LSTM, nn.GRU, nn.RNN)}


@contextmanager
def sums_in_fp32() -> Iterator[None]:
    """Keep a GPU from adding the parts of a product in 16 bits, which the emulation never does."""
    with ExitStack() as undo:
        for name in ("fp16", "bf16"):
            flag = torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction"
            undo.callback(setattr, *flag, getattr(*flag))
            setattr(*flag, False)
        yield


def compare(names: dict[str, Run], settings: Settings) -> str:
    cases = [
        (name, run, low)
        for (name, run), low in itertools.product(names.items(), (FP16, BF16))
        if not (low == BF16 and name.startswith(_KNOWN_IN_BF16))
    ]
    with ampcourse.emulate_gpu():
        emulated = [outcome_of(run, "cpu", low) for _, run, low in cases]
    with settings.device(), sums_in_fp32():
        real = [outcome_of(run, "cuda", low) for _, run, low in cases]
    problems = [
        f"{name}, {low}: {problem}"
        for (name, _, low), ours, theirs in zip(cases, emulated, real, strict=True)
        if (problem := difference(ours, theirs, low, name.split()[0] not in _NOT_UNIQUE))
    ]
    return "\n".join(problems)


def checks(settings: Settings) -> dict[str, Check]:
    by_operator: dict[str, dict[str, Run]] = {}
    for name, run in runs().items():
        by_operator.setdefault(name.split()[0], {})[name] = run
    return {name: partial(compare, cases, settings) for name, cases in by_operator.items()}
