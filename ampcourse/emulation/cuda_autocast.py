"""CUDA's autocast table, applied to CPU tensors.

Autocast is a layer of the dispatcher with one kernel for each listed operator. This module puts
CUDA's rule in the CPU's layer, and takes out the operators that only the CPU lists.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ampcourse._containers import map_tensors, tensors_in
from ampcourse._patching import around
from ampcourse._torch_internals import OpOverload, without_cpu_autocast, without_function_modes
from ampcourse.emulation.dispatch import aten_operator, operators_with_kernel

TO_16_BITS = """
    _convolution _convolution.deprecated addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d
    conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
TO_FP32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits
    cdist cosh cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm.dim
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_sqrth log
    log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d nuclear_norm nuclear_norm.dim
    pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm
    rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d
"""
FP32_UNLESS_ASKED = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
TO_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""
# CUDA casts these one level down, in cuDNN's operator, which the CPU never reaches.
RECURRENT_LAYERS = """
    gru.data gru.input lstm.data lstm.input rnn_relu.data rnn_relu.input rnn_tanh.data
    rnn_tanh.input
"""
# CUDA lists no cast for these. Their CPU kernels call listed operators, which would be cast.
AS_GIVEN = "_native_multi_head_attention _safe_softmax pinverse"

Rule = Callable[..., Any]
# Torch's own function. The stand-in device replaces it by one that answers for the program.
_autocast_type = torch.get_autocast_dtype


def install(library: torch.library.Library, undo: ExitStack) -> None:
    on_cpu, on_cuda = operators_with_kernel("AutocastCPU"), operators_with_kernel("AutocastCUDA")
    # The table varies a little between torch releases. The installed one says what it lists.
    rules = {name: rule for name, rule in RULES.items() if name in on_cuda}
    rules |= dict.fromkeys(RECURRENT_LAYERS.split(), _as_cudnn_casts)
    rules |= dict.fromkeys(AS_GIVEN.split(), _as_given)
    for name, rule in rules.items():
        # Where the CPU has this rule too, its own kernel is quicker and caches the cast weights.
        if not (rule in (_to_16_bits, _to_fp32) and name in on_cpu):
            library.impl(name, partial(_apply, rule, aten_operator(name)), "AutocastCPU")
    for name in on_cpu - on_cuda - rules.keys():
        library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")

    # Without a dtype, autocast means fp16 on CUDA and bf16 on the CPU. An open block keeps its own.
    if not torch.is_autocast_enabled("cpu"):
        undo.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.float16)

    # Transformer layers leave their fused inference path under autocast, but ask only about CUDA's.
    undo.enter_context(around(torch.backends.mha, "get_fastpath_enabled", _fastpath_enabled))


def _fastpath_enabled(is_enabled: Callable[[], bool]) -> bool:
    return is_enabled() and not torch.is_autocast_enabled("cpu")


def _apply(rule: Rule, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with without_cpu_autocast(), without_function_modes():
        return rule(operator, *args, **kwargs)


def _is_castable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast(dtype: torch.dtype, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return map_tensors(lambda tensor: tensor.to(dtype) if _is_castable(tensor) else tensor, args)


def _as_given(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def _to_16_bits(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*_cast(_autocast_type("cpu"), args), **kwargs)


def _as_cudnn_casts(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run a recurrent layer in fp16 even under bf16 autocast, like ATen/cudnn/AutocastRNN.cpp."""
    dtype = torch.float16 if torch.backends.cudnn.enabled else _autocast_type("cpu")
    return operator(*_cast(dtype, args), **kwargs)


def _to_fp32(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*_cast(torch.float32, args), **kwargs)


def _fp32_unless_asked(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    # The dispatcher leaves out arguments at their default, so a dtype that is here was asked for.
    asked = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if _is_castable(args[0]) and not asked:
        kwargs["dtype"] = torch.float32
    return operator(*args, **kwargs)


def _to_widest(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    widest = _autocast_type("cpu")
    for tensor in filter(_is_castable, tensors_in(args)):
        if torch.float32 in (widest, tensor.dtype):
            widest = torch.float32
        elif tensor.dtype != widest:
            raise RuntimeError(
                f"{operator} got a {tensor.dtype} tensor under {widest} autocast, which CUDA "
                f"refuses. Cast it to {widest} or torch.float32 first."
            )
    return operator(*_cast(widest, args), **kwargs)


def _norm_in_fp32(
    operator: OpOverload, tensor: torch.Tensor, p: Any = 2, dim: Any = (), keepdim: bool = False
) -> torch.Tensor:
    dtype = torch.float32 if _is_castable(tensor) else tensor.dtype
    return torch.ops.aten.norm.ScalarOpt_dim_dtype(tensor, p, dim, keepdim, dtype=dtype)


def _refuse(operator: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, so CUDA refuses them: their "
        "gradient can be too large for float16. Remove the sigmoid before the loss and use "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(TO_16_BITS.split(), _to_16_bits),
    **dict.fromkeys(TO_FP32.split(), _to_fp32),
    **dict.fromkeys(FP32_UNLESS_ASKED.split(), _fp32_unless_asked),
    **dict.fromkeys(TO_WIDEST.split(), _to_widest),
    "norm.Scalar": _norm_in_fp32,
    "norm.ScalarOpt_dim": _norm_in_fp32,
    "binary_cross_entropy": _refuse,
}
