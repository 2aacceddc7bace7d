"""Which attention kernels the card has for a call. The arithmetic is the same for all of them.

The rules and their words are those of sdp_utils_cpp.h and cuda/sdp_utils.cpp in PyTorch's
aten/src/ATen/native/transformers. Each rule returns why a kernel is ruled out, or "".
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcourse._patching import around, replaced
from ampcourse._torch_internals import ATTENTION_QUESTIONS, HAS_FLASH_ATTENTION
from ampcourse.emulation.dispatch import Kernel, wrap_cpu_kernels
from ampcourse.emulation.gpus import Gpu
from ampcourse.emulation.stand_in.answers import always
from ampcourse.emulation.stand_in.places import SCALAR_TYPE_NAMES, scalar_type_name, this_thread
from ampcourse.numerics.formats import SIXTEEN_BITS


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False

    def sizes(self, dim: int) -> list[int]:
        return [tensor.size(dim) for tensor in self[:3]]

    @property
    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self[:3])


Rule = Callable[[Call], str]


def _unless(holds: object, reason: str) -> str:
    return "" if holds else reason


def switched_on(is_enabled: Callable[[], bool], name: str, _: Call) -> str:
    return _unless(is_enabled(), f"{name} has been runtime disabled.")


def ampere_or_later(name: str, _: Call) -> str:
    major, minor = torch.cuda.get_device_capability()
    return _unless(
        major >= 8,
        f"{name} only supports gpu architectures in the range [sm80, sm121]. Attempting to run on "
        f"a sm {major}.{minor} gpu.",
    )


def four_dimensions(call: Call) -> str:
    query, key, value = (tensor.dim() for tensor in call[:3])
    return _unless(
        query == key == value == 4,
        "All fused kernels requires query, key and value to be 4 dimensional, but got Query dim: "
        f"{query}, Key dim: {key}, Value dim: {value} instead.",
    )


def types(*allowed: torch.dtype) -> Rule:
    def rule(call: Call) -> str:
        has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
        names = [SCALAR_TYPE_NAMES[each] for each in allowed if has_bf16 or each != torch.bfloat16]
        query, key, value = map(scalar_type_name, call[:3])
        return _unless(
            query == key == value and query in names,
            f"Expected query, key and value to all be of dtype: {{{', '.join(names)}}}. Got Query "
            f"dtype: {query}, Key dtype: {key}, and Value dtype: {value} instead.",
        )

    return rule


def no_mask(call: Call) -> str:
    return _unless(call.attn_mask is None, "Flash Attention does not support non-null attn_mask.")


def square_if_causal(call: Call) -> str:
    queries, keys, _ = call.sizes(-2)
    return _unless(
        not call.is_causal or queries == keys,
        "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k. Got "
        f"seqlen_q: {queries} seqlen_k: {keys}.",
    )


def flash_head_size(call: Call) -> str:
    return _unless(
        len(set(call.sizes(-1))) == 1 and call.query.size(-1) <= 256,
        "Flash attention requires q,k,v to have the same last dimension and to be less than or "
        "equal to 256.",
    )


def flash_head_size_in_training(call: Call) -> str:
    major, minor = torch.cuda.get_device_capability()
    is_limited = call.needs_gradients and ((major == 8 and minor >= 6) or major == 12)
    size = call.query.size(-1)
    return _unless(
        not is_limited or size <= 192 or (size > 224 and not call.dropout_p),
        "Flash attention currently doesn't support training with head_dim ∈ (192, 224] or "
        "(head_dim ∈ (224, 256] and dropout > 0.0) on gpu architectures in the range[sm86, sm89].",
    )


def efficient_head_size(call: Call) -> str:
    has_tensor_cores = call.query.itemsize == 2 or torch.cuda.get_device_capability() >= (8, 0)
    multiple = (8 if call.query.itemsize == 2 else 4) if has_tensor_cores else 1
    query, key, value = call.sizes(-1)
    return _unless(
        query == key and all(size > 0 and size % multiple == 0 for size in (query, value)),
        f"Mem efficient attention requires last dimension of inputs to be divisible by {multiple}.",
    )


def aligned(call: Call) -> str:
    offsets = [each.storage_offset() * each.itemsize for each in call[:3] if each.numel()]
    return _unless(
        torch.cuda.get_device_capability() < (8, 0) or all(each % 16 == 0 for each in offsets),
        "Mem efficient attention on sm80 or newer requires q, k, and v storage offsets * "
        "element_size to be aligned to 16 bytes.",
    )


def cudnn_head_size(call: Call) -> str:
    largest = 256 if torch.cuda.get_device_capability()[0] in (9, 10) else 128
    sizes = query, _, value = call.sizes(-1)
    has_backward = max(sizes) <= 128 or (query, value) in ((192, 128), (256, 256))
    return (
        _unless(max(sizes) <= largest, f"head_dim should be no more than {largest}")
        or _unless(all(size % 8 == 0 for size in sizes), "head_dim should be a multiple of 8")
        or _unless(
            has_backward or not call.needs_gradients,
            "cuDNN SDPA on SM 9.0/10.x does not support backward with these head dimensions.",
        )
    )


def cudnn_lengths(call: Call) -> str:
    major, minor = torch.cuda.get_device_capability()
    queries, keys, _ = call.sizes(-2)
    return (
        _unless(
            max(call.query.shape[:2]) <= 65535,
            "cuDNN SDPA does not support batch size or num_heads greater than 65535.",
        )
        or _unless(
            queries != 1 or major != 10,  # Torch 2.14 comes with cuDNN 9.24.0.
            f"cuDNN SDPA decode is disabled on SM {major}.{minor} for cuDNN versions 9.19-9.25.0 "
            "(except 9.24.1)",
        )
        or _unless(keys != 1, "cudnn SDPA does not support key/value sequence length 1.")
        or _unless(
            queries != 1 or not call.dropout_p,
            "cudnn SDPA does not support query sequence length 1 with dropout.",
        )
    )


def cudnn_dropout(call: Call) -> str:
    return _unless(
        16 * call.dropout_p % 1 == 0, "cuDNN dropout probability resolution is limited to 1/16."
    )


def cudnn_mask(call: Call) -> str:
    mask = call.attn_mask
    return _unless(
        mask is None or (mask.dim() in (2, 4) and not mask.requires_grad),
        "cuDNN attention takes a mask of 2 or 4 dimensions that needs no gradient.",
    )


def may_be_nondeterministic(_: Call) -> str:
    return _unless(torch.get_deterministic_debug_mode() < 2, "cuDNN SDPA is not deterministic.")


def same_batch_and_heads(call: Call, *, any_groups: bool = False) -> str:
    start = "For dense inputs, both fused kernels require query, key and value to have the same"
    query, key, value = call.sizes(1)
    is_grouped = call.enable_gqa and all(heads and query % heads == 0 for heads in (key, value))
    fits = (any_groups or key == value) if is_grouped else key == value in (1, query)
    return _unless(len(set(call.sizes(0))) == 1, f"{start} batch_size.") or _unless(
        fits, f"{start} num_heads."
    )


def not_empty(call: Call) -> str:
    return _unless(
        all(call.sizes(-2)), "All fused kernels do not support zero seq_len_q or seq_len_kv."
    )


def unit_stride(call: Call, *, unless_single: bool = False) -> str:
    tensors = [] if unless_single and call.query.size(-1) == 1 else [*call[:3]]
    return _unless(
        all(each.stride(-1) == 1 for each in (*tensors, call.attn_mask) if each is not None),
        "All fused kernels require the last dimension of the input to have stride 1.",
    )


KERNELS: dict[str, list[Rule]] = {
    "Memory efficient": [
        partial(switched_on, cuda.mem_efficient_sdp_enabled, "Memory Efficient attention"),
        *(four_dimensions, efficient_head_size, aligned, not_empty, unit_stride),
        *(same_batch_and_heads, types(torch.float16, torch.float32, torch.bfloat16)),
    ],
    "Flash attention": [
        partial(switched_on, cuda.flash_sdp_enabled, "Flash attention"),
        *(four_dimensions, no_mask, flash_head_size, partial(ampere_or_later, "Flash attention")),
        *(flash_head_size_in_training, square_if_causal, types(*SIXTEEN_BITS)),
        *(same_batch_and_heads, not_empty, partial(unit_stride, unless_single=True)),
    ],
    "cuDNN attention": [
        partial(switched_on, cuda.cudnn_sdp_enabled, "cuDNN attention"),
        *(four_dimensions, may_be_nondeterministic, types(*SIXTEEN_BITS)),
        *(cudnn_mask, partial(ampere_or_later, "cuDNN MHA"), cudnn_dropout, not_empty),
        *(partial(unit_stride, unless_single=True), partial(same_batch_and_heads, any_groups=True)),
        *(cudnn_head_size, cudnn_lengths),
    ],
}


def install(undo: ExitStack) -> None:
    wrap_cpu_kernels(undo, {"scaled_dot_product_attention": _attend})
    undo.enter_context(around(*HAS_FLASH_ATTENTION, always(True)))
    for kernel, point in zip(KERNELS, ATTENTION_QUESTIONS, strict=True):
        undo.enter_context(around(*point, partial(_can_use, kernel)))


def has_fused_kernel(call: Call, gpu: Gpu) -> bool:
    """Whether this card can run the call without keeping the scores."""
    with replaced(torch.cuda, "get_device_capability", always((gpu.major, gpu.minor))):
        usable = {kernel for kernel in KERNELS if not _obstacle(kernel, call)}
    if call.enable_gqa and torch.__version__ < "2.14":  # Until then, it may lack grouped heads.
        usable.discard("Memory efficient")
    return bool(usable)


def _obstacle(kernel: str, call: Call) -> str:
    if _ADDS_A_BATCH and all(tensor.dim() == 3 for tensor in call[:3]):
        mask = call.attn_mask
        mask = mask[None] if mask is not None and mask.dim() == 3 else mask
        call = Call(call.query[None], call.key[None], call.value[None], mask, *call[4:])
    return next(filter(None, (rule(call) for rule in KERNELS[kernel])), "")


_ADDS_A_BATCH = torch.__version__ >= "2.14"  # normalize_unbatched_input


def _can_use(kernel: str, ask: Callable[..., bool], given: Any, debug: bool = False) -> bool:
    # Inside a call of torch no tensor says "cuda". So torch's own code, which would go on to
    # launch the kernel, gets the CPU's answer.
    if not given.query.is_cuda or given.query.is_nested:
        return ask(given, debug)
    tensors = given.query, given.key, given.value, given.attn_mask
    reason = _obstacle(kernel, Call(*tensors, given.dropout, given.is_causal, given.enable_gqa))
    if reason and debug:
        warnings.warn(reason, stacklevel=4)
    return not reason


def _attend(native: Kernel, *args: Any, **kwargs: Any) -> Tensor:
    if not this_thread.running_on or cuda.math_sdp_enabled():
        return native(*args, **kwargs)
    if not (
        cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    ):
        raise RuntimeError(
            "No viable backend for scaled_dot_product_attention was found. This is likely due to "
            "turning off both the math kernel and the fused kernels."
        )
    call = Call(*args)._replace(enable_gqa=kwargs.get("enable_gqa", False))
    reasons = {kernel: _obstacle(kernel, call) for kernel in KERNELS}
    if all(reasons.values()):
        for kernel, reason in reasons.items():
            warnings.warn(f"{kernel} kernel not used because:", stacklevel=1)
            warnings.warn(reason, stacklevel=1)
        raise RuntimeError("No available kernel. Aborting execution.")
    return with_the_cpus_kernels(native, *args, **kwargs)


def with_the_cpus_kernels(attend: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """The program may have allowed only kernels that the CPU lacks."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return attend(*args, **kwargs)
