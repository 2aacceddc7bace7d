"""Checks and hints for lesson 3."""

import copy

import torch
from torch import nn

from ampcourse._torch_internals import AnyBatchNorm
from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tensor,
    as_tuple,
    close,
    describe,
    expect,
    forbid,
    require,
    seeds,
)
from ampcourse.numerics.rounding import round_to

CHECKS = Checks()

BUILT_IN_NORMS = ("batch_norm", "native_batch_norm", "BatchNorm2d", "batch_norm_update_stats")


@CHECKS.add(
    Exercise("update_running_stats", "Keep running statistics", points=3, minutes=8),
    "One number for each channel means reducing over all the other dimensions: dim=(0, 2, 3).",
    "Convert the batch to float32 first. The variance of a float16 tensor is float16, and "
    "converting an inf afterwards does not bring it back.",
    "Tensor.var divides by n - 1 unless told otherwise, which is what BatchNorm stores.",
)
def update_running_stats(answer: Answer) -> None:
    forbid(answer, *BUILT_IN_NORMS)
    for spread, momentum in ((3.0, 0.1), (1000.0, 0.1), (1000.0, 0.25)):
        batch = (spread * (torch.randn(4, 3, 2, 5) + 1)).half()
        old_mean, old_var = torch.randn(3), torch.rand(3) + 1
        results = as_tuple(
            answer(old_mean.clone(), old_var.clone(), batch, momentum), "mean", "var"
        )
        variance, mean = torch.var_mean(batch.double(), dim=(0, 2, 3))
        other_variances = {
            "It divides by n. BatchNorm stores the variance that divides by n - 1.": (
                variance * 39 / 40
            ),
            "That uses the standard deviation, not the variance.": variance.sqrt(),
        }
        for name, result, old, new, others in (
            ("mean", results[0], old_mean, mean, {}),
            ("variance", results[1], old_var, variance, other_variances),
        ):
            got = as_tensor(result, f"The {name}")
            require(
                got.shape == (3,) and got.dtype == torch.float32,
                f"For 3 channels the {name} should be float32 of shape (3,), but it is "
                f"{describe(got)}.",
            )
            old = old.double()
            exact = old.lerp(new, momentum)
            problem = f"The new running {name} differs from BatchNorm's."
            mistakes = {why: old.lerp(value, momentum) for why, value in others.items()}
            mistakes |= {
                "`momentum` is the weight of the new batch, not of the old value.": (
                    new.lerp(old, momentum)
                ),
                "That is the batch's own, with nothing of the old value.": new,
                "Use the `momentum` that is passed in.": old.lerp(new, 0.1),
            }
            otherwise = (
                "Take it over all of a channel's values at once, dim=(0, 2, 3), and return the "
                "mean first."
            )
            if not got.isfinite().all() or close(got, exact, rtol=2e-3, atol=1e-3):
                otherwise = "It was computed in float16: convert the batch before reducing it."
            expect(got, exact, problem, mistakes, otherwise, rtol=1e-5, atol=1e-6)


@CHECKS.add(
    Exercise("batchnorm_eval", "16 bits outside, 32 inside", points=2, minutes=6),
    "A vector of shape (C,) lines up with the last dimension of x. Reshape it to (C, 1, 1) so "
    "that it lines up with the channels.",
    "Bring x up to float32. Never bring the statistics down. Convert only the final result back "
    "to x.dtype.",
)
def batchnorm_eval(answer: Answer) -> None:
    forbid(answer, *BUILT_IN_NORMS)
    cases = ((1.0, 0.5, torch.float16), (2000.0, 1e-5, torch.float16), (1.0, 0.1, torch.bfloat16))
    for spread, eps, dtype in cases:
        x = (spread * torch.randn(2, 3, 4, 3)).to(dtype)
        vectors = (spread * torch.randn(3), spread**2 * (torch.rand(3) + 0.5), *torch.randn(2, 3))
        got = as_tensor(answer(x.clone(), *(vector.clone() for vector in vectors), eps))
        require(
            got.dtype == dtype and got.shape == x.shape,
            f"The next layer needs {describe(x)}, like x. The result is {describe(got)}.",
        )
        mean, var, weight, bias = (vector.double().view(3, 1, 1) for vector in vectors)
        scaled = (x - mean) * weight
        by_column = (x - vectors[0]) / (vectors[1] + eps).sqrt() * vectors[2] + vectors[3]
        expect(
            got,
            scaled / (var + eps).sqrt() + bias,
            f"For inputs of about {spread:g} with eps={eps}, the result differs from BatchNorm's.",
            {
                "The statistics line up with the width of x, not with its channels.": by_column,
                "It is only the bias: the variance was cast to float16 and became inf.": (
                    bias.expand(x.shape)
                ),
                "eps belongs inside the square root.": scaled / (var.sqrt() + eps) + bias,
                "Add the `eps` that is passed in.": scaled / var.sqrt() + bias,
                "The square root is missing.": scaled / (var + eps) + bias,
                "The weight and the bias are missing.": (x - mean) / (var + eps).sqrt(),
            },
            rtol=4 * torch.finfo(dtype).eps,
            atol=4 * torch.finfo(dtype).eps,
        )
    _require_one_rounding(answer)


def _require_one_rounding(answer: Answer) -> None:
    # Each of these is a small difference of large numbers, which only fp32 gets right.
    for mean, weight, bias in ((3000.9, 1.0, 0.0), (0.0, 1.0003, -3000.0)):
        vectors = tuple(torch.tensor([value]) for value in (mean, 1.0, weight, bias))
        got = as_number(answer(torch.full((1, 1, 1, 1), 3000.0).half(), *vectors, 1e-12))
        right = (3000 - mean) * weight + bias
        expect(
            got,
            right,
            f"With x=3000, mean={mean}, var=1, weight={weight} and bias={bias} the result should "
            f"be {right:.1f}, not {got:.1f}. Something was rounded to 16 bits before the very end.",
            atol=0.01,
        )


def _model_with_norms() -> nn.Module:
    block = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Sequential(nn.BatchNorm3d(2)))
    block.register_parameter("gain", nn.Parameter(torch.randn(2)))
    block.register_buffer("table", torch.randn(2))
    block.register_buffer("positions", torch.arange(3))
    block.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    block.append(nn.LayerNorm(2))
    model = nn.Sequential(
        nn.Linear(2, 2), nn.BatchNorm2d(2), nn.BatchNorm1d(2, affine=False), block
    )
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(1e5, 1e6) if name.endswith("running_var") else tensor.normal_()
    return model


@CHECKS.add(
    Exercise("half_except_norms", "Convert a model", points=3, minutes=10),
    "model.modules() visits every layer at any depth, and isinstance(layer, BATCH_NORMS) tells "
    "which to leave alone. But layer.half() also converts everything inside that layer.",
    "layer.parameters(recurse=False) and layer.buffers(recurse=False) give only a layer's own "
    "tensors.",
    "Assigning to tensor.data changes a parameter or a buffer in place, dtype included. Do that "
    "only where tensor.is_floating_point().",
)
def half_except_norms(answer: Answer) -> None:
    forbid(answer, "half_with_float_norms")
    for _ in seeds(2):
        for original in (_model_with_norms(), nn.BatchNorm1d(2), nn.Linear(2, 2)):
            given = copy.deepcopy(original)
            converted = answer(given)
            require(
                isinstance(converted, nn.Module),
                f"The result should be the model, but is {describe(converted)}.",
            )
            require(converted is given, "Convert the model that is passed in, not a copy of it.")
            after = converted.state_dict()
            require(
                after.keys() == original.state_dict().keys(),
                "The converted model has other layers or tensors than the original.",
            )
            for name, before in original.state_dict().items():
                _require_converted(original, name, before, after[name])
            require(
                all(weight.requires_grad for weight in converted.parameters()),
                "Some parameters no longer require a gradient, so they would not train.",
            )


def _require_converted(
    model: nn.Module, name: str, before: torch.Tensor, after: torch.Tensor
) -> None:
    path, _, own_name = name.rpartition(".")
    layer = model.get_submodule(path)
    tensor = f"`{own_name}` of a {'nested ' if '.' in path else ''}{type(layer).__name__}"
    if not before.is_floating_point():
        require(after.dtype == before.dtype, f"{tensor} is not floating-point. Leave it as it is.")
    elif isinstance(layer, AnyBatchNorm):
        require(
            after.dtype == torch.float32,
            f"{tensor} is {after.dtype}. Every kind of BatchNorm stays float32, at any depth. "
            "Mind that a layer's .half() and .parameters() reach into the layers inside it.",
        )
        require(
            torch.equal(after, before),
            f"{tensor} is float32, but its values changed. Going to float16 and back loses "
            "digits, and turns a large variance into inf. Do not convert the norms at all.",
        )
    else:
        advice = "A layer that contains others can have tensors of its own."
        if own_name == "table":
            advice = "Floating-point buffers have to be converted too."
        elif not list(layer.children()):
            advice = "Convert every layer that is not a BatchNorm, even if it is the whole model."
        require(after.dtype == torch.float16, f"{tensor} is still {after.dtype}. {advice}")
        require(torch.equal(after, before.half()), f"{tensor} has lost its values.")


@CHECKS.add(
    Exercise("surviving_eps", "An eps that survives", points=2, minutes=6),
    "torch.tensor(eps, dtype=dtype) rounds to the nearest value, which may be below eps. Compare "
    "its .item() with eps to find out.",
    "If it was rounded down, step up once: torch.nextafter(value, larger) takes two tensors of "
    "the same dtype, and gives the neighbour of `value` on the side of `larger`.",
)
def surviving_eps(answer: Answer) -> None:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for eps in (1e-8, 1e-12, 2.0**-10, 1e-5, 1e-4, 7e-8, 3e-3, 1e-3, 1.0001):
            got = as_number(answer(eps, dtype))
            gave = f"surviving_eps({eps}, {dtype}) gave {got}"
            require(
                round_to(got, dtype) > 0,
                f"{gave}, which is zero in that type. (Comparing a tensor with eps rounds eps to "
                "the tensor's type too. Compare Python floats.)",
            )
            require(got >= eps, f"{gave}, which is less than eps. Round up, not to the nearest.")
            stored = round_to(got, dtype).to(dtype)
            require(stored.item() == got, f"{gave}, which is not a value of that type.")
            below = stored.nextafter(torch.zeros_like(stored)).item()
            advice = "Use the dtype that is passed in, and step up only when rounding went down."
            if got == torch.finfo(dtype).eps:
                advice = "finfo's `eps` is something else: the gap at 1."
            if got == torch.finfo(dtype).smallest_normal:
                advice = "finfo's `tiny` is the smallest normal value. Subnormals go lower."
            require(below < eps, f"{gave}, but {below} is large enough too. {advice}")
