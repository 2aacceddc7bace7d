"""Checks and hints for lesson 15."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_tensor,
    close,
    describe,
    device_type,
    expect,
    forbid,
    joined,
    require,
    seeds,
)

CHECKS = Checks(also_on_a_gpu=True)

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
Batch = tuple[torch.Tensor, torch.Tensor]


def _autocast(dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """A block in that type, or no block for None."""
    return nullcontext() if dtype is None else torch.autocast(device_type(), dtype)


def _setting(dtype: torch.dtype | None) -> str:
    return "without autocast" if dtype is None else f"under {dtype} autocast"


def _forbid_decorators(answer: Any) -> None:
    """Refuse `custom_fwd` and `custom_bwd`, also as decorators, which `forbid` looks through."""
    forbid(answer, "custom_fwd", "custom_bwd")
    for name in ("forward", "backward"):
        code = getattr(getattr(answer, name, None), "__code__", None)
        require(
            code is None or code.co_filename != torch.amp.autocast_mode.__file__,
            f"Your `{name}` has one of torch.amp's decorators. Do their work yourself.",
        )


@CHECKS.add(
    Exercise("fresh_steps", "Fresh weights at every step", points=2, minutes=6),
    "Start from the loop in `train`, and put an autocast block around the line with the loss.",
    "Inside a caller's block, the end of your own block does not empty the cache. Either do not "
    "use the cache, or empty it whenever the weights have changed.",
    "Pass cache_enabled=False to your block, or call torch.clear_autocast_cache() after each "
    "optimizer.step().",
)
def fresh_steps(answer: Answer) -> None:
    for number in seeds(2):
        model = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 7, bias=False))
        batches = [(torch.randint(7, (3, 5)), torch.randint(7, (3, 5))) for _ in range(3 + number)]
        reference = copy.deepcopy(model)
        right_losses = _train(reference, batches)
        right_move = joined(reference.parameters()) - joined(model.parameters())
        for in_a_block in (False, True):
            trained = copy.deepcopy(model)
            losses = _watched_steps(answer, trained, batches, in_a_block)
            require(
                isinstance(losses, list) and len(losses) == len(batches),
                f"The result should be a list of {len(batches)} losses, but is {describe(losses)}.",
            )
            require(
                all(isinstance(loss, float) for loss in losses),
                "The losses should be Python floats. Use loss.item().",
            )
            move = joined(trained.parameters()) - joined(model.parameters())
            require(move.any(), "The weights never moved. Call backward and optimizer.step().")
            require(
                (move - right_move).norm() < 0.05 * right_move.norm(),
                "The weights did not end where one step on each batch takes them. Are the old "
                "gradients cleared before every backward pass, the first one too?",
            )
            expect(losses, right_losses, "The list should hold each step's own loss.", rtol=0.02)


def _train(model: nn.Module, batches: Sequence[Batch]) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1.0), []
    for tokens, targets in batches:
        optimizer.zero_grad()
        with torch.autocast(device_type(), BF16, cache_enabled=False):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _watched_steps(
    answer: Answer, model: nn.Sequential, batches: Sequence[Batch], in_a_block: bool
) -> Any:
    def in_backward(gradient: torch.Tensor) -> None:
        require(
            in_a_block or not torch.is_autocast_enabled(device_type()),
            "backward was called inside your autocast block. Put only the loss into it.",
        )

    def in_forward(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        require(layer.weight.dtype == FP32, "Leave the model's weights in float32.")
        require(
            output.dtype == BF16,
            f"The model's linear layer ran in {output.dtype}. It should run under autocast with "
            "dtype=torch.bfloat16.",
        )
        fresh = F.linear(inputs[0].detach().to(BF16), layer.weight.detach().to(BF16))
        require(
            close(output, fresh, rtol=0.01, atol=1e-3),
            "Inside a caller's autocast block, a step used stale copies of the weights. The cache "
            "is emptied only when the outermost block ends, and that is not yours.",
        )
        if output.requires_grad:
            output.register_hook(in_backward)

    model[1].register_forward_hook(in_forward)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)  # As if left over from earlier training.
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    # Every check runs with the cache off, so the caller's block has to ask for it.
    callers_block = torch.autocast(device_type(), BF16, cache_enabled=True)
    try:
        with callers_block if in_a_block else nullcontext():
            return answer(model, optimizer, list(batches))
    finally:
        torch.clear_autocast_cache()


class _Mixer(nn.Module):
    """A layer with nested weights, which takes every kind of argument."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))

    def forward(self, *arguments: Any) -> torch.Tensor:
        require(
            len(arguments) == 4,
            f"The island got 4 arguments, but its layer got {len(arguments)}. Give functional_call "
            "all of them in one flat tuple. A list counts as a single argument.",
        )
        x, shift, rows, factor = arguments
        require(x.dtype == FP32, f"The layer got x in {x.dtype}. Autocast off widens nothing.")
        require(shift.dtype == FP32, f"The layer got its second argument in {shift.dtype}.")
        require(
            rows.dtype == torch.int64 and isinstance(factor, int),
            "An integer argument was converted. Widen only floating-point tensors.",
        )
        require(
            all(weight.dtype == FP32 for weight in self.parameters()),
            "The layer ran with its 16-bit weights. Give it float32 copies with functional_call.",
        )
        result = self.inner(x + shift)
        require(
            result.dtype == FP32,
            f"The layer's products ran in {result.dtype}: autocast has cast their inputs straight "
            "back. Switch it off around the layer, for x.device.type.",
        )
        return factor * result[rows]


class _Waves(nn.Module):
    """A layer without weights, like a rotary one, whose angles are too large for 16 bits."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (torch.arange(1000.0, 1004.0)[:, None] @ x[:1]).cos()


class _Router(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).argmax(dim=1)


@CHECKS.add(
    Exercise("Fp32Island", "An fp32 island", points=3, minutes=10),
    "There are four steps: widen the weights, widen the arguments, call the layer with autocast "
    "off, and cast a floating-point result back.",
    "weight.float() leaves the stored weight alone, and autograd follows it. Collect these in a "
    "dictionary by name. self.layer.float() would change the layer itself.",
    "Widen an argument only if torch.is_tensor(value) and value.is_floating_point(). Then call "
    "functional_call(self.layer, weights, arguments) in a block with enabled=False.",
)
def fp32_island(answer: Answer) -> None:
    forbid(answer)
    cases = ((FP32, BF16, BF16), (FP32, FP32, FP16), (BF16, BF16, None), (FP16, FP16, FP16))
    for stored, given, autocast in cases:
        layer = _Mixer().to(stored)
        reference = copy.deepcopy(layer).float()
        x, shift = (torch.randn(4, 6).to(given).requires_grad_() for _ in range(2))
        rows, gradient = torch.tensor([3, 0, 1]), torch.randn(3, 6).to(given)
        island = answer(layer)
        with _autocast(autocast):
            result = as_tensor(island(x, shift, rows, 3))
            require(
                torch.is_autocast_enabled(device_type()) == (autocast is not None),
                "Your island left autocast changed for the layers after it. Use a `with` block.",
            )
        require(
            all(weight.dtype == stored for weight in layer.parameters()),
            f"The layer's stored weights were {stored}, and you have converted them. Use copies.",
        )
        require(
            result.dtype == given,
            f"For x in {given}, the result should be {given} too, but is {result.dtype}.",
        )
        right = reference(x.float(), shift.float(), rows, 3).to(given)
        expect(result, right, "The result is not that of the layer in float32.", atol=1e-6)

        right_grads = torch.autograd.grad(right, [x, shift, *reference.parameters()], gradient)
        if result.requires_grad:
            result.backward(gradient)
        for tensor, right_grad in zip([x, shift, *layer.parameters()], right_grads, strict=True):
            whose = "A stored weight" if isinstance(tensor, nn.Parameter) else "An input"
            require(
                tensor.grad is not None and close(tensor.grad, right_grad, 0.01, 1e-4),
                f"{whose} did not get its gradient. Autograd follows .float(), but not .detach(), "
                ".data or a copy of the layer.",
            )
    x = torch.rand(2, 5).bfloat16()
    with _autocast(BF16):
        result = as_tensor(answer(_Waves())(x))
    expect(
        result,
        _Waves()(x.float()).bfloat16(),
        "A layer without weights did not compute in float32. Take the device from x.",
        atol=1e-6,
    )
    router = _Router(5, 9)
    with _autocast(BF16):
        choices = as_tensor(answer(router)(x))
    require(
        choices.dtype == torch.int64 and torch.equal(choices, router(x.float())),
        f"A router's choices should come out as they are, in int64, but you return "
        f"{describe(choices)}. Cast only a floating-point result.",
    )


def _summable(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Sizes from 1 to 2. In 16 bits, four products of them add up exactly in any order."""
    return ((1 + torch.rand(rows, columns)) * torch.randn(rows, columns).sign()).to(dtype)


@CHECKS.add(
    Exercise("AmpMatmul", "A custom Function", points=3, minutes=12),
    "Start from PlainMatmul. Its forward pass already computes the right result, but it has to "
    "leave a note for the backward pass.",
    "In forward, store on ctx whether autocast is on and which type it uses. Asking in backward "
    "is too late.",
    "In backward, compute both products inside torch.autocast(kind, dtype=..., enabled=...), with "
    "the two values from ctx.",
)
def amp_matmul(answer: Any) -> None:
    _forbid_decorators(answer)
    # The types of a and b, and of autocast in the forward and in the backward pass.
    cases = (
        (FP32, FP32, None, None),
        (FP32, FP32, BF16, None),
        (FP32, FP32, FP16, None),
        (BF16, FP32, BF16, None),
        (FP32, FP16, FP16, None),
        (BF16, BF16, None, None),
        (FP32, FP32, None, BF16),
        (FP32, FP32, FP16, BF16),
    )
    for number in seeds(2):
        inner = 3 + number
        for a_type, b_type, forward, backward in cases:
            dtype = forward or a_type
            a = _summable(4, inner, a_type).requires_grad_()
            b = _summable(inner, 3, b_type).requires_grad_()
            gradient = _summable(4, 3, dtype)
            with _autocast(forward):
                result = as_tensor(answer.apply(a, b))
            require(
                result.dtype == dtype,
                f"For {a_type} @ {b_type} {_setting(forward)}, the result should be {dtype}, but "
                f"is {result.dtype}.",
            )
            right = a.detach().to(dtype) @ b.detach().to(dtype)
            expect(result, right, f"The result is not a @ b in {dtype}.", atol=1e-5)
            with _autocast(backward):
                _backward(result, gradient)
            _expect_product_gradients(a, b, gradient, forward, backward)
    _expect_separate_notes(answer)


def _backward(result: torch.Tensor, gradient: torch.Tensor) -> None:
    """Run a Function's backward pass, and explain the errors that autograd words badly."""
    try:
        result.backward(gradient)
    except (RuntimeError, TypeError) as error:
        require(
            not any(words in str(error) for words in ("same dtype", "scalar type")),
            "In your backward pass, two types met in a product. In forward, note autocast's "
            "settings for the inputs' kind of device on ctx, and restore them in backward.",
        )
        bad_results = ("number of gradients", "invalid gradient", "expected Variable")
        require(
            not any(words in str(error) for words in bad_results),
            "backward should return one flat tuple, with a gradient or None for each argument of "
            "forward after ctx, in the same order. A gradient has its argument's shape.",
        )
        raise


def _expect_product_gradients(
    a: torch.Tensor,
    b: torch.Tensor,
    gradient: torch.Tensor,
    forward: torch.dtype | None,
    backward: torch.dtype | None,
) -> None:
    def gradients_in(dtype: torch.dtype) -> torch.Tensor:
        for_a = gradient.to(dtype) @ b.detach().to(dtype).T
        for_b = a.detach().to(dtype).T @ gradient.to(dtype)
        return joined([for_a.to(a.dtype), for_b.to(b.dtype)])

    advice = "Open a block of your own in backward, with both dtype= and enabled= as in forward."
    expect(
        joined(as_tensor(tensor.grad, "Each input's gradient") for tensor in (a, b)),
        gradients_in(gradient.dtype),
        f"With the forward pass {_setting(forward)} and the backward pass {_setting(backward)}, "
        f"the gradients should be multiplied in {gradient.dtype}.",
        {
            f"Yours are multiplied in {other}. {advice}": gradients_in(other)
            for other in (FP32, FP16, BF16)
        },
        "They are gradient @ b.T and a.T @ gradient.",
        atol=1e-5,
    )


def _expect_separate_notes(answer: Any) -> None:
    a, b = (_summable(4, 4, FP32).requires_grad_() for _ in range(2))
    first, gradient = answer.apply(a, b), _summable(4, 4, FP32)
    with _autocast(BF16):
        answer.apply(a, b)
    first.backward(gradient)
    expect(
        a.grad,
        gradient @ b.detach().T,
        "A later call has changed the backward pass of an earlier one. Keep the settings on ctx, "
        "of which each call has its own.",
        atol=1e-5,
    )


class _Part(nn.Module):
    """A part of a model that ends on an fp32 island, and notes the type of each of its runs."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.island = nn.Linear(6, 8), nn.Linear(8, 5)
        self.runs: list[torch.dtype] = []
        self.kind = device_type()  # The default device does not reach into a backward pass.

    def forward(self, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        hidden = self.first(x).tanh()
        self.runs.append(hidden.dtype)
        if others:
            rows, scale, mask = others
            hidden = hidden[rows] * scale * mask
        with torch.autocast(self.kind, enabled=False):
            return self.island(hidden.float())


@CHECKS.add(
    Exercise("TypedCheckpoint", "A checkpoint that keeps its types", points=3, minutes=14),
    "In forward, note autocast's settings on ctx, and save all inputs with "
    "ctx.save_for_backward(*inputs).",
    "In backward, detach each input, and let it require a gradient only if the original does. "
    "The .grad of the others stays None, which is just what you have to return for them.",
    "Only the call of the function goes inside torch.enable_grad() and your autocast block. "
    "output.backward(gradient) comes after both.",
)
def typed_checkpoint(answer: Any) -> None:
    _forbid_decorators(answer)
    forbid(answer, "checkpoint", "CheckpointFunction", "checkpoint_sequential")
    # The type of x, that of autocast, and whether there are more inputs than x.
    cases = ((FP32, None, False), (FP32, BF16, False), (FP32, FP16, True), (BF16, BF16, True))
    for _ in seeds(2):
        for given, autocast, several in cases:
            inputs = [torch.randn(4, 6).to(given).requires_grad_()]
            if several:
                inputs += [torch.tensor([2, 0, 3, 1]), torch.randn(8).requires_grad_()]
                inputs += [torch.rand(4, 1)]
            _expect_checkpointed(answer.apply, inputs, autocast)

    part, x = _Part(), torch.randn(4, 6, requires_grad=True)
    first = answer.apply(part, x)
    with _autocast(BF16):
        answer.apply(part, x)
        first.backward(torch.ones_like(first))
    require(
        part.runs[-1] == FP32,
        "The first run was without autocast, but the second took on the settings of a later "
        "block. Keep them on ctx, and open your own block even if it has enabled=False.",
    )


def _expect_checkpointed(
    checkpointed: Callable[..., Any], inputs: list[torch.Tensor], autocast: torch.dtype | None
) -> None:
    part, gradient = _Part(), torch.randn(4, 5)
    reference = copy.deepcopy(part)
    needing = [tensor for tensor in inputs if tensor.requires_grad]
    with _autocast(autocast):
        right = reference(*inputs)
        result = as_tensor(checkpointed(part, *inputs))
    expect(result, right, "The result should be that of function(*inputs).", atol=1e-6)
    right_grads = torch.autograd.grad(right, [*needing, *reference.parameters()], gradient)

    runs_before = len(part.runs)
    _backward(result, gradient)
    require(
        runs_before == 1 and len(part.runs) == 2,
        "The function should run once in forward and once more in backward, so that no "
        "activations have to be kept.",
    )
    require(
        part.runs[1] == part.runs[0],
        f"The function first ran in {part.runs[0]}, and then in {part.runs[1]}. Note autocast's "
        "settings in forward, and restore them for the second run.",
    )
    require(
        all(weight.grad is not None for weight in part.parameters()),
        "The weights inside the function got no gradients. Call .backward on the second result.",
    )
    require(
        all(tensor.grad is not None for tensor in needing),
        "An input that requires a gradient got none. Return the .grad of each detached input.",
    )
    got = [as_tensor(tensor.grad) for tensor in (*needing, *part.parameters())]
    island_grad, right_island_grad = got[-2], right_grads[-2]
    require(
        close(island_grad, right_island_grad, 1e-5, 1e-5)
        or not close(island_grad, right_island_grad, 0.05, 0.05),
        "The backward pass of an fp32 island inside the function ran in 16 bits. Call the inner "
        "backward after your autocast block has ended.",
    )
    expect(
        joined(got),
        joined(right_grads),
        "The gradients differ from those without a checkpoint. Detach the inputs before the "
        "second run, and send `gradient` through its result once.",
        rtol=1e-5,
        atol=1e-5,
    )
