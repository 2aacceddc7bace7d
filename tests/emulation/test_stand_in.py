"""Code that says "cuda", in the ways that people write it."""

import copy
import io
import pickle
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import ampcourse
from ampcourse import emulate_gpu
from ampcourse.models import SmallTransformer

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:.*deprecated", "ignore:To copy", "ignore:.*prototype"
)
CUDA, HALF = torch.device("cuda", 0), torch.float16


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def under_default_device(make):
    with torch.device("cuda"):
        return make()


def ones():
    return torch.ones(2, device="cuda")


ON_THE_GPU = [
    lambda: torch.ones(2).cuda(),
    lambda: torch.ones(2).cuda(0, non_blocking=True),
    lambda: torch.ones(2).to("cuda:0"),
    lambda: torch.ones(2).to(0),
    lambda: torch.ones(2).to(torch.device("cuda"), HALF, non_blocking=True),
    lambda: torch.ones(2).to(device="cuda", dtype=HALF),
    lambda: torch.ones(2).to(ones()),
    lambda: torch.ones(2).type_as(ones()),
    lambda: torch.ones(2).type(torch.cuda.HalfTensor),
    lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
    lambda: torch.cuda.FloatTensor([1, 1]),
    lambda: torch.ones(2, device=0),
    lambda: torch.ones(2, device=torch.device(0)),
    lambda: torch.tensor([1.0, 1.0], device=torch.accelerator.current_accelerator()),
    lambda: torch.as_tensor(np.ones(2), device="cuda"),
    lambda: torch.ones_like(torch.empty(2), device="cuda"),
    lambda: ones().new_ones(2),
    lambda: ones().new_tensor(torch.ones(2)),
    lambda: nn.LayerNorm(2).to(ones()).weight,
    lambda: torch.nested.nested_tensor([ones()]).to_padded_tensor(0)[0],
    lambda: torch.nested.nested_tensor([torch.ones(2)], device="cuda")[0],
    lambda: torch.jit.script(nn.ReLU())(ones()),
    lambda: ones().half() * torch.tensor(1.0),
    lambda: torch.cat([ones(), ones()]).max(0, keepdim=True).values.expand(2),
    lambda: ones().to_sparse().to_dense(),
    lambda: nn.Parameter(ones()),
    lambda: nn.LayerNorm(2).cuda().weight,
    lambda: nn.LayerNorm(2).to(0).weight,
    lambda: nn.LayerNorm(2, device="cuda").weight,
    lambda: copy.deepcopy(nn.LayerNorm(2).cuda()).weight,
    lambda: nn.init.ones_(nn.LayerNorm(2, device="meta").to_empty(device="cuda").weight),
    lambda: under_default_device(lambda: nn.LayerNorm(2).weight),
    lambda: reloaded(ones()),
    lambda: torch.func.vmap(torch.func.grad(torch.exp))(ones() - 1),
    lambda: nn.DataParallel(nn.Identity(), [0])(torch.ones(2)),
    lambda: torch.histc(torch.arange(2, device="cuda"), 2),
    lambda: F.interpolate(ones().half()[None, None, None], (1, 2), mode="bilinear", antialias=True)[
        0, 0, 0
    ],
    lambda: reloaded(torch.ones(2), map_location="cuda"),
    lambda: reloaded(torch.ones(2), map_location={"cpu": "cuda:0"}),
    lambda: reloaded(torch.ones(2), map_location=lambda storage, _: storage.cuda(0)),
]
ON_THE_CPU = [
    lambda: torch.ones(2) * 1,
    lambda: ones().cpu() * 1,
    lambda: ones().to("cpu"),
    lambda: ones().type(torch.FloatTensor),
    lambda: torch.ones_like(ones(), device="cpu"),
    lambda: torch.as_tensor(ones(), device="cpu"),
    lambda: torch.empty(2).copy_(ones()),
    lambda: torch.ones(2).view_as(ones()),
    lambda: torch.ones(2, pin_memory=True),
    lambda: under_default_device(lambda: torch.ones(2, device="cpu")),
    lambda: reloaded(ones(), map_location="cpu"),
    lambda: torch.ones(ones().sum().long()),
    lambda: torch.tensor([ones()[0], ones()[1]]),
    lambda: torch.ones(2).new_tensor(ones()),
    lambda: torch.ones(3)[: ones().sum().long()],
    lambda: torch.full_like(torch.zeros(2), ones()[0]),
    lambda: torch.zeros(2).fill_(ones()[0]),
    lambda: torch._foreach_neg([ones(), -torch.ones(2)])[1],
]


@pytest.mark.parametrize("make", ON_THE_GPU + ON_THE_CPU)
def test_a_tensor_says_where_it_was_put(make, gpu):
    tensor = make()
    expected = (
        (CUDA, True, False, 0) if make in ON_THE_GPU else (torch.device("cpu"), False, True, -1)
    )
    assert (tensor.device, tensor.is_cuda, tensor.is_cpu, tensor.get_device()) == expected
    assert tensor.tolist() == [1, 1]


def test_a_move_copies_and_staying_does_not(gpu):
    array = np.zeros(2, dtype=np.float32)
    host = torch.from_numpy(array)
    moved = [host.cuda(), torch.as_tensor(array, device="cuda")]
    snapshot = moved[0].cpu()
    assert moved[0].cuda() is moved[0].to("cuda:0") is moved[0] and host.cpu() is host
    for tensor in moved:
        tensor += 1
    assert not host.any() and not snapshot.any()


def test_old_type_names(gpu):
    assert ones().half().type() == "torch.cuda.HalfTensor"
    assert isinstance(ones(), torch.cuda.FloatTensor)
    assert not isinstance(torch.ones(2), torch.cuda.FloatTensor)


def test_lazy_layers_and_packed_sequences(gpu):
    layer, reader = nn.LazyLinear(4).cuda(), nn.LSTM(4, 3).cuda()
    steps = layer(torch.ones(5, 2, 6, device="cuda"))
    with torch.autocast("cuda"):
        output, _ = reader(nn.utils.rnn.pack_padded_sequence(steps, [5, 3]))
    values, lengths = nn.utils.rnn.pad_packed_sequence(output)
    assert (values.device, values.dtype, lengths.device.type) == (CUDA, HALF, "cpu")


def test_generators_and_saved_random_state(gpu):
    def draw(generator=None):
        return torch.randn(4, device="cuda", generator=generator).tolist()

    generator = torch.Generator(device="cuda").manual_seed(1)
    assert generator.device.type == "cuda" and isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    twin, state = pickle.loads(pickle.dumps(generator)), generator.get_state()
    assert draw(generator) == draw(twin) == draw(generator.set_state(state)) != draw(generator)

    torch.cuda.manual_seed_all(5)
    states, first = reloaded(torch.cuda.get_rng_state_all()), draw()
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng():
        assert draw() == first
    assert draw() == first != draw() and torch.cuda.initial_seed() == 5


def test_a_checkpoint_from_a_real_gpu_loads(stand_in):
    file, retagged = io.BytesIO(), io.BytesIO()
    torch.save({"weight": torch.ones(2), "random": bytes(range(16))}, file)
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(retagged, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    saved = torch.load(io.BytesIO(retagged.getvalue()))
    assert saved["weight"].device == CUDA
    draws = []
    for _ in range(2):
        torch.cuda.set_rng_state(torch.tensor(list(saved["random"]), dtype=torch.uint8))
        draws.append(torch.rand(1, device="cuda").item())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_pin_their_batches(workers, gpu):
    loader = DataLoader(TensorDataset(torch.arange(4.0)), 2, pin_memory=True, num_workers=workers)
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() and batch.is_cpu for batch in batches)
    assert torch.cat([batch.cuda(non_blocking=True) for batch in batches]).tolist() == [0, 1, 2, 3]


def product_type():
    return (torch.eye(2).cuda() @ torch.eye(2, device="cuda")).dtype


@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        (lambda: torch.autocast("cuda"), HALF),
        (lambda: torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.cuda.amp.autocast(), HALF),
        (lambda: torch.autocast(ones().device.type, enabled=ones().is_cuda), HALF),
        (lambda: torch.autocast("cuda", enabled=False), torch.float32),
        (lambda: torch.autocast("cpu", HALF), torch.float32),
    ],
)
def test_autocast(block, dtype, gpu):
    with block():
        assert product_type() == dtype
    assert product_type() == torch.float32


def test_operators_that_only_cuda_lists_follow_its_type(gpu):
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.mv(torch.eye(2).cuda(), ones()).dtype == torch.bfloat16
        assert torch.dot(ones().bfloat16(), ones()).dtype == torch.float32


def test_only_cudas_own_switch_turns_its_autocast_off(gpu):
    with torch.autocast("cpu", torch.bfloat16):
        with torch.autocast("cuda"):
            with torch.autocast("cpu", enabled=False):
                assert torch.is_autocast_enabled() and not torch.is_autocast_enabled("cpu")
                assert product_type() == HALF
            with torch.autocast("cuda", enabled=False):
                assert product_type() == torch.float32
            assert ones().half().softmax(0).dtype == torch.float32
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.bfloat16


@pytest.mark.parametrize("cast", [None, torch.float32])
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_custom_functions(spelling, cast, gpu):
    amp, options = (
        (torch.amp, {"device_type": "cuda"}) if spelling == "new" else (torch.cuda.amp, {})
    )
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        @amp.custom_fwd(cast_inputs=cast, **options)
        def forward(ctx, x):
            seen.extend([x.dtype, product_type()])
            return x * 1

        @staticmethod
        @partial(amp.custom_bwd, **options)
        def backward(ctx, gradient):
            seen.extend([product_type(), gradient.device])
            return gradient

    with torch.autocast("cuda"):
        result = Probe.apply(ones().half().requires_grad_())
    result.sum().backward()
    assert seen == [cast or HALF] * 3 + [CUDA]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_repeats_the_forward_pass(reentrant, gpu):
    def block(x):
        assert x.is_cuda
        return F.dropout(x @ torch.randn(4, 4, device="cuda")).square()

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = torch.ones(4, 4, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            loss = run(x).sum()
        loss.backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients) and gradients[0].device == CUDA


def test_torchvision_operators_get_cudas_casts(gpu):
    ops = pytest.importorskip("torchvision.ops")
    images, offsets = torch.ones(1, 1, 3, 3, device="cuda"), torch.zeros(1, 18, 1, 1, device="cuda")
    with torch.autocast("cuda"):
        result = ops.deform_conv2d(images.half(), offsets.half(), images)
    assert (result.item(), result.dtype, result.device) == (9, HALF, CUDA)


def test_activations_can_be_offloaded(gpu):
    x = ones().requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * x).sum()
    loss.backward()
    assert x.grad.tolist() == [2, 2]


def test_other_threads(gpu):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.autocast("cuda")(product_type)).result() == HALF


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_the_scaler_skips_an_overflow_and_then_steps(options, gpu):
    layer = nn.Linear(2, 1).cuda()
    optimizer = torch.optim.AdamW(layer.parameters(), **options)
    scaler, moved = torch.cuda.amp.GradScaler(), []
    for _ in range(2):
        before = layer.weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(ones()).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, layer.weight))
    assert (moved, scaler.get_scale()) == ([False, True], 2**15)


def test_training_keeps_every_bit_of_the_plain_emulation():
    def losses(device):
        torch.manual_seed(0)
        model, images = SmallTransformer(16, 1).to(device), torch.rand(4, 28, 28, device=device)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.GradScaler(device, 256)
        for _ in range(3):
            with torch.autocast(device):
                loss = model(images).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield loss.item()

    with emulate_gpu():
        expected = list(losses("cpu"))
    with emulate_gpu(cuda=True):
        assert list(losses("cuda")) == expected


def test_attention_runs_whichever_kernel_is_asked_for(gpu):
    q = torch.ones(1, 2, 8, 8, device="cuda", dtype=HALF)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(F.scaled_dot_product_attention(q, q, q), q)


def test_streams_and_events(gpu):
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in "ab")
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        assert torch.cuda.current_stream() == side
        ones().record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    torch.cuda.synchronize()
    time.sleep(0.01)
    end.record()
    torch.accelerator.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert start.elapsed_time(end) >= 9


def test_the_profiler_records_the_cpu_quietly(stand_in, capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        product_type()
    assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")
    assert "CUDA" not in capfd.readouterr().err


def test_memory_counters_follow_the_tensors(gpu):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tensor, on_the_cpu = torch.zeros(2**18, dtype=HALF, device="cuda"), torch.zeros(2**18)
    assert torch.accelerator.memory_allocated() - before == tensor[:1].untyped_storage().nbytes()
    del tensor, on_the_cpu
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before == 2**19
    assert torch.cuda.mem_get_info()[0] <= torch.cuda.get_device_properties(0).total_memory


@pytest.mark.parametrize(
    ("name", "capability", "has_bf16"),
    [("t4", (7, 5), False), ("a100", (8, 0), True), ("H100", (9, 0), True)],
)
def test_capability_queries(name, capability, has_bf16, stand_in):
    with emulate_gpu(cuda=True, gpu=name):
        assert name.upper() in torch.cuda.get_device_name(0)
        assert torch.cuda.get_device_capability() == capability
        assert torch.cuda.is_bf16_supported(including_emulation=False) == has_bf16
        # By default, torch counts it as support if a bf16 tensor can be made, as it can on a T4.
        assert torch.cuda.is_bf16_supported()
    assert "A100" in torch.cuda.get_device_name()
    assert torch.accelerator.is_available() and torch.accelerator.device_count() == 1
    assert torch.get_device_module() is torch.cuda


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cuda": True, "gpu": "a1000"}, 'Did you mean "a100"'),
        ({"gpu": "t4"}, "Add cuda=True"),
        ({"cuda": "t4"}, "True or False"),
    ],
)
def test_wrong_calls(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        emulate_gpu(**options)


def test_compile_runs_eagerly_and_says_so(stand_in):
    layer = nn.Linear(2, 2).cuda()
    layer.register_forward_hook(lambda *_: torch.tensor(torch.compiler.is_compiling()))
    with pytest.warns(UserWarning, match="torch.compile runs eagerly"):
        compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    assert not compiled(ones()) and "_orig_mod.weight" in compiled.state_dict()


def test_a_model_can_be_exported(gpu):
    layer = nn.Linear(2, 2).cuda()
    assert torch.equal(torch.export.export(layer, (ones(),)).module()(ones()), layer(ones()))


def build_an_extension(folder):
    from torch.utils.cpp_extension import load_inline

    load_inline("fused", "", "__global__ void k() {}", build_directory=str(folder))


def call_a_cuda_only_operator(_):
    torch.library.custom_op(
        "probe::scale",
        lambda x: x * 2,
        mutates_args=(),
        device_types="cuda",
        schema="(Tensor x) -> Tensor",
    )(ones())


def import_flash_attention(_):
    raise ModuleNotFoundError("No module named 'flash_attn'", name="flash_attn")


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda _: torch.cuda.CUDAGraph(), "A CUDA graph"),
        (lambda _: torch.cuda.make_graphed_callables(abs, (ones(),)), "A CUDA graph"),
        (lambda _: torch.cuda.cudart(), "torch.cuda.cudart"),
        (build_an_extension, 'The CUDA extension "fused"'),
        (call_a_cuda_only_operator, "The operator probe::scale"),
        (import_flash_attention, "flash-attn"),
    ],
)
def test_what_needs_a_real_gpu_is_named(use, named, tmp_path):
    with pytest.raises(ampcourse.NeedsGPUError, match=f"^{named}.* needs a real GPU"):  # noqa: SIM117
        with emulate_gpu(cuda=True):
            use(tmp_path)


def test_the_programs_own_errors_stay_as_they_are():
    with pytest.raises(RuntimeError, match="cannot be multiplied"), emulate_gpu(cuda=True):
        torch.ones(2, 3, device="cuda") @ torch.ones(2, 3, device="cuda")


def everything_in_torch():
    modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "torch" and m]
    owners = [*modules, torch.Tensor, torch.UntypedStorage, torch.distributed.ProcessGroup]
    owners += [threading.Thread, sys.modules["multiprocessing.spawn"]]
    return {
        (id(owner), name): value
        for owner in owners
        for name, value in list(vars(owner).items())
        if callable(value)
    }


def settings():
    return (
        torch.cuda.is_available(),
        torch.cuda.default_generators,
        torch.get_default_device(),
        torch.get_device_module(),
        torch._C._len_torch_function_stack(),
        torch._dynamo.eval_frame._stance.stance,
        torch._C._dispatch_dump_table("aten::batch_norm_stats"),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
    )


def test_leaving_restores_torch():
    emulate_gpu(cuda=True).start().stop()  # For the imports that it makes
    functions, before = everything_in_torch(), settings()
    with pytest.raises(ZeroDivisionError), emulate_gpu(cuda=True):
        from torch.cuda import is_available

        torch.set_default_device("cuda")
        tensor = torch.ones(2)
        assert tensor.is_cuda and settings() != before
        1 / 0  # noqa: B018
    after = everything_in_torch()
    assert [key for key, function in functions.items() if after.get(key) is not function] == []
    assert settings() == before and tensor.is_cpu and is_available() == before[0]


def test_it_nests_with_the_plain_emulation_in_any_order():
    has_gpu = torch.cuda.is_available()
    plain = emulate_gpu().start()
    assert torch.cuda.is_available() == has_gpu
    with emulate_gpu(cuda=True):
        plain.stop()
        with emulate_gpu(), torch.autocast("cuda"):
            assert ones().half().softmax(0).dtype == torch.float32
        assert ones().is_cuda
    assert torch.cuda.is_available() == has_gpu


def test_answers_that_a_library_has_cached_are_asked_for_again():
    @cache
    def is_gpu_available():
        return torch.cuda.is_available()

    @cache
    def load_model():
        return torch.cuda.is_available(), object()

    before, model = is_gpu_available(), load_model()
    with emulate_gpu(cuda=True):
        assert is_gpu_available()
    assert is_gpu_available() == before and load_model() is model


def test_ranks_with_nccl_device_ids_and_synchronised_norms(stand_in):
    def on_rank(batch):
        rank = torch.distributed.get_rank()
        torch.cuda.set_device(rank)
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(4), nn.Tanh()).cuda()
        split = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
        group = torch.distributed.new_group(backend="nccl")
        parallel = nn.parallel.DistributedDataParallel(split, [rank], process_group=group)
        whole(batch.cuda()).square().sum().backward()
        (2 * parallel(batch[:2] if rank else batch[2:]).square().sum()).backward()
        assert torch.distributed.get_backend(group) == "nccl"
        torch.distributed.barrier(device_ids=[rank])
        torch.testing.assert_close(split.state_dict(), whole.state_dict())
        for ours, right in zip(split.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, right.grad, rtol=1e-4, atol=1e-4)
        return str(split[0].weight.device)

    assert ampcourse.run_on_ranks(on_rank, torch.randn(7, 4, 3), timeout=120) == [
        "cuda:0",
        "cuda:1",
    ]


def test_ranks_with_one_seed_draw_different_shards_and_equal_replicas(stand_in):
    def on_rank():
        from torch.distributed import tensor as sharded

        torch.cuda.set_device(torch.distributed.get_rank())
        torch.manual_seed(0)
        mesh = sharded.init_device_mesh("cuda", (2,))
        layer = torch.distributed.fsdp.fully_shard(nn.Linear(4, 4).cuda(), mesh=mesh)
        layer.reset_parameters()
        shard, replica = (
            sharded.randn(4, device_mesh=mesh, placements=[placement])
            for placement in (sharded.Shard(0), sharded.Replicate())
        )
        drawn = layer.weight.to_local(), shard.to_local(), replica.to_local(), torch.rand(4)
        return [each.tolist() for each in drawn]

    first, second = ampcourse.run_on_ranks(on_rank, timeout=120)
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True, True]


def test_libraries_find_what_they_ask_about(gpu):
    assert torch.version.cuda and torch.backends.cuda.is_built() and torch.backends.cudnn.version()
    assert torch.backends.cudnn.is_acceptable(ones())
    assert not torch.backends.cudnn.is_acceptable(ones().cpu())
    assert torch.cuda.Stream().device_type == torch._C._autograd.DeviceType.CUDA.value
    members = dir(getattr(torch._C, "_CudaDeviceProperties", object))  # CUDA's builds have it.
    properties = torch.cuda.get_device_properties()
    assert [name for name in members if name[0] != "_" and not hasattr(properties, name)] == []


def test_a_build_for_the_cpu_names_a_version_of_cuda_meanwhile(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with emulate_gpu(cuda=True):
        assert int(torch.version.cuda.split(".")[0]) >= 12
    assert torch.version.cuda is None


def test_a_printed_tensor_shows_its_device(gpu):
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    assert repr(weight.data) == f"{weight.data}" == "tensor([1., 1.], device='cuda:0')"
    assert str(weight).endswith("tensor([1., 1.], device='cuda:0', requires_grad=True)")
    assert str(weight.half()).replace("\n      ", "") == (
        "tensor([1., 1.], device='cuda:0', dtype=torch.float16, grad_fn=<ToCopyBackward0>)"
    )
    assert str(weight.data.cpu()) == "tensor([1., 1.])"
    for other in (weight.data.to_sparse(), weight.new_zeros(99, 99), weight.new_zeros(0)):
        assert "device='cuda:0'" in str(other)


def test_dlpack_keeps_the_device(gpu):
    x = torch.ones(4, device="cuda")
    used = torch.cuda.memory_allocated()
    shared = [torch.from_dlpack(each) for each in (x, torch.utils.dlpack.to_dlpack(x[2:]))]
    assert all(each.is_cuda for each in shared) and torch.cuda.memory_allocated() == used
    assert torch.from_dlpack(x.cpu()).is_cpu and torch.from_dlpack(np.ones(2)).is_cpu
