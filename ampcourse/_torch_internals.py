"""Every private name of torch that the package uses. When a new release breaks us, look here.

Unless a comment says otherwise, torch 2.11, 2.13, 2.14 and 2.16 all have each of them. The names
of operators, such as "_to_copy", are not listed: they are data that the dispatcher hands to us.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo as never_compiled  # It imports the compiler late.
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _push_mode as push_function_mode
from torch.utils._device import DeviceContext as DefaultDeviceMode
from torch.utils._device import _device_constructors as factories
from torch.utils._python_dispatch import TorchDispatchMode

from ampcourse._patching import replaced

__all__ = [
    "AnyBatchNorm",
    "DefaultDeviceMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "factories",
    "function_modes",
    "never_compiled",
    "pop_function_mode",
    "push_function_mode",
]

# The dispatcher

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
operators_registered_for = torch._C._dispatch_get_registrations_for_dispatch_key
has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key


GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
antialiased_bilinear = torch.ops.aten._upsample_bilinear2d_aa
antialiased_bicubic = torch.ops.aten._upsample_bicubic2d_aa


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def take_apart(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator that is written in terms of others. `decompose` may use a Python version."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def remove_kernels(library: torch.library.Library) -> None:
    """Unregister a library's kernels now, without waiting for the garbage collector."""
    library._destroy()


def without_cpu_autocast() -> AbstractContextManager[None]:
    """Keep autocast from casting again inside an operator whose types are settled."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU)


# Modes, which see each call: function modes above autocast, and dispatch modes below it

without_autocast = torch._C._DisableAutocast
without_dispatch_modes = torch._C._DisableTorchDispatch
without_function_modes: Any = torch._C.DisableTorchFunction  # And without subclasses' overrides
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# It belongs to TorchScript, which torch is removing.
is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)


def reach_dispatch_modes() -> None:
    """Set the dispatcher's flags for a mode that is on the stack, if torch has dropped them."""
    for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, True)


def is_faking() -> bool:
    """Whether operations run on fake tensors, as when DTensor works out shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def takes_the_default_device(function: Any) -> bool:
    """Whether it makes a new tensor, as `torch.zeros` does."""
    return function in import_module("torch.utils._device")._device_constructors()


def import_compiler() -> None:
    """Import the compiler, which would otherwise cost the first optimizer some seconds."""
    import_module("torch._dynamo")


def compile_only_its_callees(function: Callable[..., Any]) -> None:
    """Make the compiler skip this function, and begin with each one that it calls."""
    import_module("torch._dynamo.eval_frame").skip_code(function.__code__)


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode under which nothing is compiled, so it skips the slow hiding from that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def count_open_autocast_blocks() -> int:
    """Return how many autocast blocks are open.

    Autocast keeps its 16-bit copies of the weights until the outermost block ends.
    """
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# Autograd

running_node = torch._C._current_autograd_node


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_checkpointing() -> bool:
    """Whether this is inside `checkpoint(use_reentrant=False)`, the first time or the second."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def number_of(node: Any) -> int:
    """Return a node's number. Nodes are numbered in the order that the forward pass makes them."""
    return node._sequence_nr()


def latest_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1


def constant_factor(product: Any) -> Any:
    """The factor of a multiplication's node that needs no gradient."""
    return getattr(product, "_saved_other" if product.next_functions[0][0] else "_saved_self", 1.0)


# Tensors

is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
unwrap_func_wrapper = torch._C._functorch.get_unwrapped
is_symbolic_zero = torch.Tensor._is_zerotensor
sparse_values = torch.Tensor._values


# Each of these works on a list of tensors in one call, which on a GPU is one kernel.
add_to_each = torch._foreach_add_
copy_each = torch._foreach_copy_
multiply_each = torch._foreach_mul_
subtract_each = torch._foreach_sub_
negated_copies = torch._foreach_neg
norm_of_each = torch._foreach_norm


def fused_adam(group: dict[str, Any], *tensors: tuple[torch.Tensor, ...]) -> None:
    """Run the kernel of Adam or AdamW with a group's settings. It does not count the step.

    The tensors are the weights, the gradients, the two moments and the step counts.
    """
    weights, gradients, first_moments, second_moments, counts = tensors
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")}
    settings["beta1"], settings["beta2"] = group["betas"]
    kernel(weights, gradients, first_moments, second_moments, (), counts, amsgrad=False, **settings)


def fake_tensors() -> Any:
    """The module with FakeTensor, FakeTensorMode, and the errors for reading a fake's values."""
    return import_module("torch._subclasses.fake_tensor")


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """The very tensor that a DTensor holds, where `to_local` may give a view. Or else `tensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(weight: torch.Tensor) -> bool:
    """Whether it is a DTensor, as under FSDP2, or belongs to the older FSDP."""
    return local_shard(weight) is not weight or hasattr(weight, "_fsdp_flattened")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


def count_writes(tensor: torch.Tensor) -> int:
    return tensor._version


# Modules and optimizers. The public methods skip empty slots, and cannot write to one.

SCALER_GOOD_STEPS_KEY = "_growth_tracker"
COPY_FOR_DATA_PARALLEL = "_replicate_for_data_parallel"  # A method of each module
SCHEDULER_ATTRIBUTE = "_last_lr"


def scale_tensor(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The scale where it lives, from the first scaled loss on. `get_scale` would wait for it."""
    return scaler._get_scale_async()


def is_fused(optimizer: object) -> bool:
    """Whether GradScaler hands it `found_inf` and `grad_scale`, and leaves the skipping to it."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


# An optimizer's attributes with the hooks that run before its step, and after it
HOOKS_BEFORE_STEP, HOOKS_AFTER_STEP = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def has_global_step_hooks() -> bool:
    module = import_module("torch.optim.optimizer")
    return bool(module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside what torch.compile returned, or None for any other module."""
    return dict(module._modules.items()).get("_orig_mod")  # A scripted module's has no `get`.


def inside_fabric(module: nn.Module) -> nn.Module | None:
    """The module inside what Lightning Fabric's `setup` returned, or None for any other module."""
    return dict(module._modules.items()).get("_forward_module")


# What torch's wrappers, and Fabric's, add to the names of the modules inside them
WRAPPERS_NAMES = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
)


def forget_hook_with_kwargs(number: int) -> None:
    """Drop the entry that a removed global hook leaves behind, which torch.compile warns of."""
    nn.modules.module._global_forward_hooks_with_kwargs.pop(number, None)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


# oneDNN


def onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():  # As on Apple silicon
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def set_onednn_enabled(enabled: bool) -> None:
    """Switch oneDNN on or off through the private call.

    The public flag can be frozen, and its context manager resets the other flags.
    """
    torch._C._set_mkldnn_enabled(enabled)


# What the stand-in device and the doctor replace while they run

Point = tuple[Any, str]  # An owner, and the name of its attribute

RUN_BACKWARD: Point = torch.autograd, "_engine_run_backward"
FROM_DLPACK: Point = torch._C, "_from_dlpack"
PRINT_TENSOR: Point = torch._tensor_str, "_str"
START_DRIVER: Point = torch.cuda, "_lazy_init"
CONVERT_MODULE: Point = torch.nn.Module, "_apply"  # What to, half, cuda and the like all call
ENTER_DEVICE: Point = torch.cuda, "_exchange_device"
LEAVE_DEVICE: Point = torch.cuda, "_maybe_exchange_device"
SLEEP: Point = torch.cuda, "_sleep"
ACCELERATOR_OR_NONE: Point = torch._C, "_accelerator_getAccelerator"
ACCELERATOR_OR_CPU: Point = torch._C, "_get_accelerator"
CHECKPOINT_COMPARISONS: Point = (
    import_module("torch.utils.checkpoint"),
    "_allowed_determinism_checks_to_fns",
)
COPY_STREAMS: Point = import_module("torch.nn.parallel._functions"), "_streams"
CUSTOM_BACKWARD: Point = torch.autograd.function.BackwardCFunction, "apply"
FLATTENS_RECURRENT_WEIGHTS: Point = torch, "_use_cudnn_rnn_flatten_weight"
GROUP_TENSORS: Point = torch._C, "_group_tensors_by_device_and_dtype"
MAKE_NESTED: Point = torch._C._nested, "nested_tensor"  # type: ignore[attr-defined]
HAS_FLASH_ATTENTION: Point = torch._C, "_is_flash_attention_available"
ATTENTION_QUESTIONS: list[Point] = [
    (torch._C, f"_can_use_{kernel}_attention") for kernel in ("mem_efficient", "flash", "cudnn")
]


def torchscript_call_points() -> list[Point]:
    """Return the methods through which TorchScript is called, if this release has it."""
    kinds = (getattr(torch._C, name, None) for name in ("ScriptFunction", "ScriptMethod"))
    return [(kind, "__call__") for kind in kinds if kind]


def new_group_point() -> Point:
    return import_module("torch.distributed.distributed_c10d"), "_new_process_group_helper"


# The names in the next two functions were checked in 2.13 and 2.14 only.


def around_sharded_draws(block: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make DTensor draw each shard's random numbers inside `block(layout, generator)`."""
    tracker = SimpleNamespace(distribute_region_enabled=True, _distribute_region=block)
    return replaced(import_module("torch.distributed.tensor._random"), "_rng_tracker", tracker)


def sharded_example_point() -> Point:
    """Return the function that makes a fake tensor, on which DTensor tries out an operator."""
    schemas = import_module("torch.distributed.tensor._op_schema")
    return schemas, "_rebuild_tensor_from_dtensor_meta"


def make_fake_point() -> Point:
    """Return the method by which torch.export and its kin make a fake tensor from a real one."""
    return fake_tensors().FakeTensorMode, "from_tensor"


def build_extension_point() -> Point:
    return import_module("torch.utils.cpp_extension"), "_jit_compile"


def compiled_call_point() -> Point:
    """Return the function through which each call of compiled code passes its compiler.

    Disabled code passes None.
    """
    return import_module("torch._dynamo.eval_frame"), "_callback_from_stance"


# Settings of the compiler: a module, a name in it, and a value
COMPILED_RANDOM_AS_EAGER = "torch._inductor.config", "fallback_random", True
COMPILED_ROUNDING_AS_EAGER = "torch._inductor.config", "emulate_precision_casts", True
COMPILED_BACKWARD_AS_EAGER = "torch._functorch.config", "backward_pass_autocast", "off"

parse_arguments_of_to = torch._C._nn._parse_to
# These return the lengths of sequences too, which always stay on the CPU.
PACKING_FUNCTIONS = (torch._pack_padded_sequence, torch._pad_packed_sequence)
