"""What kind of work an operator does, and what it reads and writes. Each kind is a set of names."""

from dataclasses import dataclass
from functools import cache

import torch

from ampcourse._torch_internals import OpOverload, schema_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _with_backward(text: str) -> frozenset[str]:
    return frozenset(name + ending for name in text.split() for ending in ("", "_backward"))


VIEWS = _names("view _unsafe_view t transpose permute expand squeeze unsqueeze select slice detach")
VIEWS |= {"alias"}
CASTS = _names("_to_copy to copy")
MODEL_CAST = "Module.to"  # No operator, but what a finding calls the cast of a whole model
# These only move or select values, so their results need not be measured.
EXACT = _names("""
    clone cat stack index index_select gather embedding where relu threshold_backward neg abs flip
    roll repeat max_pool2d_with_indices amax amin maximum minimum tril triu zero zeros zeros_like
    new_zeros ones ones_like new_ones slice_backward select_backward hardtanh_backward
    unsafe_split unsafe_chunk contiguous reshape split_with_sizes_copy chunk_cat all_gather_copy_in
""")
# Whatever lies in fresh memory means nothing.
WITHOUT_VALUES = _names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as set
    _efficientzerotensor record_stream
""")
# These take only a shape and a type from their tensor.
SHAPE_TAKING = _names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
""")
OVERWRITING = _names("copy fill zero uniform normal bernoulli")
ATTENTION = _with_backward("""
    scaled_dot_product_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_attention_math
    _native_multi_head_attention
""")
MATRIX_PRODUCTS = _with_backward("mm addmm bmm baddbmm addbmm linear matmul einsum")
CONVOLUTIONS = _with_backward("""
    convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
""")
RECURRENT_LAYERS = _with_backward("lstm gru rnn_tanh rnn_relu mkldnn_rnn_layer _cudnn_rnn")
PRODUCTS = ATTENTION | MATRIX_PRODUCTS | CONVOLUTIONS | RECURRENT_LAYERS
PRODUCTS |= _with_backward("""
    mv addmv _addmm_activation _scaled_mm _grouped_mm _sparse_addmm bilinear _trilinear conv_tbc
    lstm_cell gru_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
""")
SOFTMAXES = _names("softmax _softmax _safe_softmax _masked_softmax log_softmax _log_softmax")
SATURATING = _names("tanh sigmoid erf _softmax")
NORMS = _with_backward("""
    batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update cudnn_batch_norm instance_norm layer_norm
    native_layer_norm group_norm native_group_norm rms_norm _fused_rms_norm
    batch_norm_gather_stats_with_counts
""")
SUMS_OF_TWO = _names("add sub rsub")
ADDITIONS = SUMS_OF_TWO | _names("lerp addcmul")
ACCUMULATING = _names("""
    add addcmul addcdiv addmm baddbmm sum nansum cumsum index_add index_put _index_put_impl
    scatter scatter_add scatter_reduce embedding_dense_backward _embedding_bag
    _embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_forward_only
""")
PLACING = _names("index_put _index_put_impl index_copy scatter slice_scatter select_scatter")
UNIFORM_DRAWS = _names("rand rand_like uniform")
CLAMPS = _names("clamp clamp_min clamp_max")
DIVISIONS = _names("div divide true_divide addcdiv reciprocal")
# These turn floats into integers or truth values.
CHOICES = _names("_to_copy argmax argmin max min topk bucketize searchsorted eq ne lt le gt ge")
RANKINGS = _names("sort topk argmax argmin")
SELECTIONS = _names("nms")  # The length of their result depends on the values.
PICKS = RANKINGS | SELECTIONS | {"multinomial"}
CLASS_LOSSES = _names("nll_loss_forward nll_loss2d_forward")
UNSCALING = "_amp_foreach_non_finite_check_and_unscale"
FUSED_ON_LISTS = _names("_fused_adam _fused_adamw _fused_adagrad _fused_sgd") | {UNSCALING}
# What optimizers are made of. Torch's "pointwise" tag is missing from their foreach forms.
ELEMENTWISE = CASTS | _names("""
    add sub mul div neg abs sign sqrt rsqrt reciprocal pow lerp addcmul addcdiv maximum minimum
    clamp clamp_min clamp_max clone zero zeros_like
    _fused_adam _fused_adamw _fused_adagrad _fused_sgd
""")
REDUCTIONS_OVER_RANKS = _names("""
    allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base
    reduce_scatter_tensor_coalesced
""")
COLLECTIVES = REDUCTIONS_OVER_RANKS | _names("""
    broadcast allgather _allgather_base allgather_into_tensor_coalesced alltoall alltoall_base
    wait_tensor
""")

# Scratch memory whose layout depends on the type, so that an fp32 kernel would misread it.
_SCRATCH = _names("workspace reserve reserveSpace weight_buf")
# Attention's notes for its backward pass. CUDA pads them with inf.
_PADDED = _names("logsumexp log_sumexp")
# Their signs are arbitrary, so the least change of the input may flip them.
_BASES = _names("U Vh eigenvectors Q R")
_RUNNING_STATISTICS = ("running_mean", "running_var")
_WITHOUT_SIDE_EFFECTS = ("aten", "torchvision")  # Of other libraries' operators we cannot know.
_RECEIVING = _names("output output_tensor output_tensors outputs")


@dataclass(frozen=True)
class Operator:
    """What we know of one overload. `name` is the same for add, add_ and _foreach_add_.

    `title` tells those three apart.
    """

    overload: OpOverload
    title: str
    name: str
    parameters: tuple[str, ...]
    writes: tuple[str, ...]
    unread: tuple[str, ...]  # Parameters whose values do not flow into the result
    padded_output: int | None
    arbitrary_outputs: tuple[int, ...]
    is_elementwise: bool
    is_on_lists: bool
    is_between_ranks: bool
    is_random: bool
    can_be_repeated: bool


@cache
def describe(overload: OpOverload) -> Operator:
    full_name, schema = overload.overloadpacket.__name__.removesuffix("_"), schema_of(overload)
    name = full_name.removeprefix("_foreach_")
    parameters = tuple(argument.name for argument in schema.arguments)
    writes = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    unread = [a.name for a in schema.arguments if a.is_out or a.name in _PADDED]
    if writes and name in OVERWRITING:
        unread = writes[:1]
    if name in SHAPE_TAKING:
        unread = list(parameters)
    # The schemas of BatchNorm and of the collectives do not admit to what they write.
    if name in NORMS and "grad_out" not in parameters and "grad_output" not in parameters:
        writes += [p for p in parameters if p in _RUNNING_STATISTICS and p not in writes]
    if overload.namespace == "c10d" and name in COLLECTIVES:
        unread = [p for p in parameters if p in _RECEIVING]
        writes = unread or list(parameters[:1])
    return Operator(
        overload,
        overload.overloadpacket.__name__,
        name,
        parameters,
        tuple(writes),
        tuple(unread),
        next((place for place, r in enumerate(schema.returns) if r.name in _PADDED), None),
        tuple(place for place, result in enumerate(schema.returns) if result.name in _BASES),
        is_elementwise=name in ELEMENTWISE,
        is_on_lists=name != full_name or name in FUSED_ON_LISTS,
        is_between_ranks=overload.namespace in ("c10d", "_c10d_functional"),
        is_random=torch.Tag.nondeterministic_seeded in overload.tags,
        can_be_repeated=overload.namespace in _WITHOUT_SIDE_EFFECTS
        and not _SCRATCH & set(parameters),
    )
