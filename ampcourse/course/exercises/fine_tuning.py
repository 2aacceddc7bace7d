"""Checks and hints for lesson 16."""

import itertools

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    WrongAnswerError,
    as_flag,
    as_tensor,
    as_tuple,
    describe,
    device_type,
    expect,
    forbid,
    recording_saved_tensors,
    require,
)
from ampcourse.numerics.quantisers import nf4_values

CHECKS = Checks(also_on_a_gpu=True)

_FP32, _BF16, _FP16 = _TYPES = torch.float32, torch.bfloat16, torch.float16

# For each setting, the type to which it converts the weights and the type of its autocast.
_SETTINGS = {
    "bf16": (None, _BF16),
    "fp16": (None, _FP16),
    "bf16-mixed": (None, _BF16),
    "16-mixed": (None, _FP16),
    "no": (None, None),
    "32-true": (None, None),
    "bf16-true": (_BF16, None),
    "16-true": (_FP16, None),
}


@CHECKS.add(
    Exercise("framework_types", "What a setting stores and computes", points=2, minutes=7),
    "Find the storage type first. Only two settings change it, and all others keep `loaded`.",
    "With autocast, the layers multiply in autocast's type. Without it, they multiply in the type "
    "in which their weights are stored.",
    "The error needs two things at once: a scaler, and weights that are stored in fp16.",
)
def framework_types(answer: Answer) -> None:
    for (setting, (converted, autocast)), loaded in itertools.product(_SETTINGS.items(), _TYPES):
        storage, compute, refuses = as_tuple(
            answer(setting, loaded), "storage type", "compute type", "the scaler refuses"
        )
        call, stored = f'framework_types("{setting}", {loaded})', converted or loaded
        why = "converts the weights" if converted else "leaves the weights as they were loaded"
        require(storage == stored, f"{call} should store in {stored}: this setting {why}.")
        why = "autocast sets that" if autocast else "without autocast, that is the storage type"
        require(
            compute == (autocast or stored),
            f"{call} should compute in {autocast or stored}: {why}.",
        )
        if autocast != _FP16:
            right, why = False, "this setting has no scaler"
        else:
            right, why = stored == _FP16, f"the gradients have the weights' type, {stored}"
        require(
            as_flag(refuses) == right,
            f"{call} should {'' if right else 'not '}stop with that error: {why}.",
        )


class _Checkpoint(nn.Module):
    """A model with a shared weight, buffers of two types, and a name that is part of others."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.embed = nn.Embedding(6, 4, dtype=dtype)
        self.head = nn.Linear(4, 6, dtype=dtype)
        self.head.weight = self.embed.weight
        self.norm = nn.LayerNorm(4, dtype=dtype)
        self.final_norm = nn.LayerNorm(4, dtype=dtype)
        self.final_norm.bias_scale = nn.Parameter(torch.ones(4, dtype=dtype))
        self.frequencies = nn.Buffer(torch.rand(4))
        self.mask = nn.Buffer(torch.ones(4, dtype=dtype))
        for weight in self.parameters():
            nn.init.normal_(weight)


@CHECKS.add(
    Exercise("prepare_for_tuning", "Prepare a checkpoint", points=2, minutes=6),
    "Go through model.named_parameters() once, and ask of each name whether it is in `trained`.",
    "Set requires_grad both ways, to True or to False. Then convert the weight straight to its "
    "final type, with `weight.data = weight.data.to(...)`.",
)
def prepare_for_tuning(answer: Answer) -> None:
    forbid(answer, "cast_mixed_precision_params", "prepare_model_for_kbit_training")
    choices = (["norm.weight", "head.bias"], ["embed.weight", "final_norm.bias"])
    for loaded, frozen, trained in itertools.product(_TYPES, (_BF16, _FP16), choices):
        model = _Checkpoint(loaded)
        model.head.bias.requires_grad_(False)
        before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        buffers = [buffer.clone() for buffer in model.buffers()]
        answer(model, list(trained), frozen)
        require(
            model.head.weight is model.embed.weight,
            "Two layers shared one weight, and now each has its own. Assign to the parameter's "
            ".data instead of making a new parameter.",
        )
        for name, weight in model.named_parameters():
            trains = name in trained
            dtype = _FP32 if trains else frozen
            role = f"With trained={trained}, {name} should {'train' if trains else 'be frozen'}"
            require(
                weight.requires_grad == trains,
                f"{role}, but its requires_grad is {weight.requires_grad}. Set it both ways, once "
                "for each parameter and on the parameter itself, and compare whole names.",
            )
            require(weight.dtype == dtype, f"{role} and be {dtype}, but it is {weight.dtype}.")
            require(
                torch.equal(weight, before[name].to(dtype)),
                f"{name} has lost digits. Convert each weight once, straight to its final type: "
                "going back to fp32 does not undo a rounding.",
            )
        for buffer, old in zip(model.buffers(), buffers, strict=True):
            require(
                buffer.dtype == old.dtype and torch.equal(buffer, old),
                f"A buffer of {old.dtype} was converted, as model.to(...) and model.float() do. "
                "Convert only the parameters.",
            )


@CHECKS.add(
    Exercise("LoraLinear", "LoRA with fp32 adapters", points=3, minutes=12),
    "Make A and B much as AddAdapter does, with device=base.weight.device. Do not give them the "
    "base's type. base.requires_grad_(False) freezes the bias too.",
    "A linear layer computes x @ W.T. So multiply x by A.T first, and that small result by B.T.",
    "Give the base x as it is, and give the adapter's path x.float(). Add the two results, and "
    "convert the sum to the type of the base's result.",
)
def lora_linear(answer: Answer) -> None:
    forbid(answer, "get_peft_model", "inject_adapter_in_model", "register_parametrization")
    for dtype, rank, alpha, bias in (
        (_BF16, 4, 8, True),
        (_FP16, 2, 3, False),
        (_FP32, 8, 32, True),
    ):
        base = nn.Linear(24, 40, bias, dtype=dtype)
        layer = answer(base, rank, alpha)
        _check_a_new_layer(layer, dtype, rank)
        with torch.no_grad():
            layer.A.normal_(std=0.2)
            layer.B.normal_(std=0.2)
        for shape in ((5, 24), (2, 3, 24)):
            _check_both_passes(layer, base, torch.randn(shape).to(dtype), alpha, rank)
        for compute in (_BF16, _FP16):
            with torch.autocast(device_type(), compute):
                output, saved = _forward(layer, torch.randn(5, 24))
            require(
                output.dtype == compute,
                f"Under autocast the base's output is {compute}, and yours is {output.dtype}. "
                "Take the type from the base's output, not from x or from the weight.",
            )
            require(
                any(tensor.dtype == compute for tensor in saved),
                "Under autocast the adapter's products still run in fp32. Leave autocast on.",
            )
    elsewhere = answer(nn.Linear(24, 40, device="meta"), 4, 8)
    require(
        elsewhere.A.is_meta and elsewhere.B.is_meta,
        "For a base on another device, A and B stay behind. Make them on base.weight.device.",
    )
    require(
        {"A", "B"} <= dict(elsewhere.named_parameters()).keys(),
        "On another device, nn.Parameter(...).to(device) gives a plain tensor, which no optimizer "
        "will update. Move the tensor first, and make it a parameter afterwards.",
    )


def _check_a_new_layer(layer: nn.Module, dtype: torch.dtype, rank: int) -> None:
    base = getattr(layer, "base", None)
    if not isinstance(base, nn.Linear):
        raise WrongAnswerError("Keep the linear layer that you were given as self.base.")
    require(base.weight.dtype == dtype, f"The base was {dtype}. Leave its type alone.")
    require(
        not any(weight.requires_grad for weight in base.parameters()),
        "Some of the base still trains. Freeze its weight and its bias.",
    )
    weights = dict(layer.named_parameters())
    for name, shape in (("A", (rank, 24)), ("B", (40, rank))):
        require(
            name in weights and weights[name].requires_grad,
            f"self.{name} has to be an nn.Parameter that trains, or no optimizer will update it.",
        )
        require(
            weights[name].shape == shape,
            f"For 24 inputs, 40 outputs and rank {rank}, {name} should have the shape {shape}, "
            f"but is {describe(weights[name])}.",
        )
        require(
            weights[name].dtype == _FP32,
            f"{name} is {weights[name].dtype}. It trains, so store it in fp32 for any base.",
        )
    require(not weights["B"].any(), "B has to start at zero, so that the model starts unchanged.")
    require(
        weights["A"].std(dim=0).min() > 0,
        "A has to start with random values. With zeros no gradient would reach B, and equal rows "
        "would all learn the same.",
    )
    require(
        weights["A"].std() < 0.75,
        "A's starting values are not small. Divide them by the square root of the number of "
        "inputs, or the adapter's result grows with the width of the layer.",
    )


def _forward(layer: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The layer's output, and the tensors that it saves for the backward pass."""
    with recording_saved_tensors() as saved:
        return as_tensor(layer(x)), saved


def _check_both_passes(
    layer: nn.Module, base: nn.Linear, x: torch.Tensor, alpha: float, rank: int
) -> None:
    output, saved = _forward(layer, x.requires_grad_())
    require(
        output.dtype == x.dtype and output.shape == (*x.shape[:-1], 40),
        f"For {describe(x)}, your result is {describe(output)}. It should have the type and the "
        "shape of the base's output.",
    )
    own = layer.get_parameter("base.weight").data_ptr()
    require(
        all(t.numel() != base.weight.numel() or t.data_ptr() == own for t in saved),
        "Your layer builds a matrix of the size of W. Multiply x by A first and by B afterwards, "
        "and let the base use its weight as it is.",
    )

    adapter = [layer.get_parameter(name) for name in "AB"]
    wide_x, a, b = (tensor.detach().double().requires_grad_() for tensor in (x, *adapter))
    frozen = wide_x @ base.weight.double().T + (0 if base.bias is None else base.bias.double())
    correction = wide_x @ a.T @ b.T
    exact = frozen + alpha / rank * correction
    expect(
        output,
        exact,
        f"With rank {rank} and alpha {alpha}, your output is wrong.",
        {
            "The adapter's result has to be multiplied by alpha / rank.": frozen + correction,
            "You multiply by alpha, and do not divide by the rank.": frozen + alpha * correction,
            "The adapter's result is never added.": frozen,
        },
        "It is the base's output, bias included, plus alpha / rank times the adapter's.",
        rtol=0.02,
        atol=0.03,
    )

    require(output.requires_grad, "No gradient flows through your layer. Is no_grad on?")
    arriving = torch.randn_like(output)
    for_x, *for_adapter = torch.autograd.grad(
        output, (x, *adapter), arriving, materialize_grads=True
    )
    exact_for_x, *exact_for_adapter = torch.autograd.grad(exact, (wide_x, a, b), arriving.double())
    expect(
        for_x,
        exact_for_x,
        "The gradient of x is wrong. Earlier layers need it from both paths, so the frozen one "
        "must not run under no_grad or be detached.",
        rtol=0.02,
        atol=0.05,
    )
    for got, right in zip(for_adapter, exact_for_adapter, strict=True):
        expect(
            got,
            right,
            "The adapter's gradients are not right to fp32's digits. Without autocast, convert x "
            "up to fp32, and not A and B down to 16 bits.",
            rtol=1e-4,
            atol=1e-4,
        )


@CHECKS.add(
    Exercise("to_nf4", "NF4", points=3, minutes=10),
    "Convert to fp32 and reshape to (-1, 64). Each row is then a block. Divide it by its amax, or "
    "by 1 where that is zero.",
    "values[:, None] - levels holds the distance from every value to every level. The index is the "
    "place of the smallest magnitude in each row, which argmin finds.",
    "With the indices in one row, `[0::2]` picks the first of each pair and `[1::2]` the second.",
)
def to_nf4(answer: Answer) -> None:
    forbid(answer, "quantise", "quantize_4bit", "quantize_nf4", "Params4bit")
    _check_nf4(
        answer,
        torch.randn(4, 64),
        "Divide each block by its scale, find the level at the smallest absolute distance, and "
        "store 16 times one index plus the next.",
    )
    _check_nf4(
        answer,
        1e-12 * torch.randn(2, 64),
        "These weights are tiny, so an epsilon or a clamp spoils the division. Divide each block "
        "by exactly its scale, and by 1 only where that is zero.",
    )
    _check_nf4(answer, torch.randn(48, 8).T, "Take the weights in the order of weight.flatten().")
    for dtype, shape in ((_BF16, (16, 128)), (_FP16, (640,))):
        sizes = 10 ** torch.empty(torch.Size(shape).numel() // 64, 1).uniform_(-4, 2)
        weight = (torch.randn(len(sizes), 64) * sizes).view(shape).to(dtype)
        _check_nf4(answer, weight, f"These weights are {dtype}. Divide in fp32.")
    with_zeros = torch.cat([torch.randn(1, 64), torch.zeros(1, 64)])
    _check_nf4(answer, with_zeros, "A block of zeros must not change the other blocks.")


def _check_nf4(answer: Answer, weight: torch.Tensor, advice: str) -> None:
    """Check the answer's NF4 form of one weight.

    `advice` says what this weight tests, for indices that match no known mistake.
    """
    given, levels = weight.clone(), nf4_values()
    results = as_tuple(answer(given, levels.clone()), "packed", "scales")
    packed, scales = (as_tensor(result, "Each result") for result in results)
    require(
        torch.equal(given, weight),
        "Your function changed the weight. For an fp32 tensor, .float() makes no copy.",
    )
    blocks = weight.double().reshape(-1, 64)
    require(
        packed.dtype == torch.uint8 and packed.shape == (weight.numel() // 2,),
        f"{weight.numel()} weights should become a row of {weight.numel() // 2} bytes of "
        f"torch.uint8, with two indices in each, but `packed` is {describe(packed)}.",
    )
    require(
        scales.dtype == _FP32 and scales.shape == (len(blocks),),
        f"For {describe(weight)}, `scales` should be fp32 with the shape ({len(blocks)},), one for "
        f"every 64 weights, but is {describe(scales)}.",
    )
    amax = blocks.abs().amax(1)
    expect(
        scales,
        amax,
        "The scales are wrong.",
        {
            "A block's largest magnitude may be that of a negative weight.": blocks.amax(1),
            "Here the scale is the amax itself, and not its inverse.": 1 / amax,
            "A block of zeros has the scale 0, even if you divide by 1.": amax.where(amax > 0, 1),
        },
        "Each is the largest magnitude of 64 weights in a row, however small that is.",
    )

    indices = torch.stack([packed // 16, packed % 16], 1).long()
    require(
        (indices.view(-1, 64)[amax == 0] == 7).all(),
        "A block of zeros should get the index 7, whose level is 0. Dividing 0 by 0 gives NaN.",
    )
    distances = ((blocks / amax.where(amax > 0, 1)[:, None]).view(-1, 1) - levels).abs()

    def excess(chosen: torch.Tensor) -> float:
        """Return how much farther the chosen levels are than the nearest. A tie gives 0."""
        return (distances.gather(1, chosen.reshape(-1, 1))[:, 0] - distances.amin(1)).max().item()

    if excess(indices) > 1e-6:
        require(
            excess(indices.flip(1)) > 1e-6,
            "The two indices in each byte are swapped. The first one is multiplied by 16.",
        )
        chosen, nearest = indices.flatten(), distances.argmin(1)
        require(
            not torch.equal(chosen.sort().values, nearest.sort().values),
            "The indices are right, but in the wrong order. Each byte holds two neighbours.",
        )
        require(
            (chosen - nearest).unique().tolist() not in ([0, 1], [-1, 0]) or excess(indices) < 0.05,
            "You always round in one direction. Look at the levels on both sides of a weight.",
        )
        raise WrongAnswerError(f"Some indices are not those of the nearest level. {advice}")


@CHECKS.add(
    Exercise("merge_adapter", "A safe merge", points=2, minutes=7),
    "The rank is the number of rows of A. Add the correction to weight.float(), and convert the "
    "sum at the very end.",
    "Autocast would run B @ A in 16 bits. Switch it off with "
    "torch.autocast(weight.device.type, enabled=False), and switch gradients off too.",
    "Test with isfinite() after the conversion. 70,000 is finite in fp32, and inf in fp16.",
)
def merge_adapter(answer: Answer) -> None:
    forbid(answer, "merge_and_unload", "get_delta_weight")
    for autocast, (stored, dtype, rank, alpha) in itertools.product(
        (False, True),
        ((_BF16, _BF16, 4, 8), (_FP32, _BF16, 2, 3), (_BF16, _FP32, 8, 4), (_FP16, _FP16, 3, 16)),
    ):
        weight = torch.randn(40, 24).to(stored)
        a, b = (nn.Parameter(0.5 * torch.randn(shape)) for shape in ((rank, 24), (40, rank)))
        before = [tensor.detach().clone() for tensor in (weight, a, b)]
        with torch.autocast(device_type(), _BF16, enabled=autocast):
            result = as_tensor(answer(weight, a, b, alpha, dtype))
        require(
            all(map(torch.equal, before, (weight, a, b))),
            "Your function changed its inputs. For an fp32 weight, .float() makes no copy.",
        )
        require(
            result.dtype == dtype and result.shape == weight.shape,
            f"The result should be {dtype} with the weight's shape, but is {describe(result)}.",
        )
        require(not result.requires_grad, "The result still needs a gradient. Use torch.no_grad().")
        product = b.detach().double() @ a.detach().double()
        exact = weight.double() + alpha / rank * product
        expect(
            result,
            exact,
            f"With rank {rank} and alpha {alpha}, the merged weight is wrong.",
            {
                "B @ A has to be multiplied by alpha / rank.": weight + product,
                "You multiply by alpha, and do not divide by the rank.": weight + alpha * product,
            },
            "It is weight + alpha / rank * B @ A, where the rank is the number of A's rows.",
            rtol=0.02,
            atol=0.1,
        )
        # fp32's own error can tip a rare element to the other side of a midpoint.
        as_good = torch.isclose(result.double(), exact.to(dtype).double(), rtol=1e-5, atol=1e-5)
        require(
            as_good.double().mean() > 0.99,
            "Under autocast your result has fewer right digits: B @ A ran in 16 bits. Switch "
            "autocast off for the device that the weight is on."
            if autocast
            else f"For a {stored} weight and a {dtype} result, you round more than once. Keep the "
            "weight and the correction in fp32 until they are added.",
        )
    _check_refusals(answer)


def _check_refusals(answer: Answer) -> None:
    def refuses(entry: float, dtype: torch.dtype) -> bool:
        b = torch.tensor([[1.0], [entry]])
        try:
            answer(torch.full((2, 3), 60_000.0), torch.ones(1, 3), b, 1, dtype)
        except ValueError:
            return True
        return False

    require(refuses(torch.nan, _BF16), "An adapter with a NaN in it should raise a ValueError.")
    require(
        refuses(10_000, _FP16) and refuses(-130_000, _FP16),
        "A sum of 70,000 or -70,000 is infinite in fp16, and should raise a ValueError. Test the "
        "result after it is converted.",
    )
    require(not refuses(10_000, _BF16), "A sum of 70,000 fits into bf16. Do not refuse it.")
