"""Each error by which the stand-in refuses a call becomes a finding, and its cure works."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ampcourse
from tests.doctor.failures import Apply

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def ones(*size, dtype=None):
    return torch.ones(size, device="cuda", dtype=dtype)


def fp8_product(size=16, left=E4M3, right=E4M3, by_columns=True):
    weight = ones(size, size).to(right)
    weight = weight.t() if by_columns else weight
    return torch._scaled_mm(ones(size, size).to(left), weight, ones(), ones(), out_dtype=torch.half)


def recurrent_gradient(with_cudnn):
    with torch.backends.cudnn.flags(enabled=with_cudnn):
        nn.LSTM(2, 2).cuda().eval()(ones(3, 2))[0].sum().backward()


def attend(*kernels):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, *kernels]):
        return F.scaled_dot_product_attention(*[ones(1, 1, 8, 8)] * 3)


def pool_gradient(warn_only):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        F.adaptive_avg_pool2d(ones(1, 1, 5, 5).requires_grad_(), 2).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def pack(lengths):
    return nn.utils.rnn.pack_padded_sequence(ones(2, 2), lengths)


def norm(inputs):
    return nn.LayerNorm(4).cuda()(inputs)


# The cause, words of the cure, the call, and the call after the cure
CASES = {
    "a batch on the CPU": (
        "device_error",
        "batch.to(device)",
        lambda: nn.Linear(2, 2).cuda()(torch.ones(2, 2)),
        lambda: nn.Linear(2, 2).cuda()(torch.ones(2, 2).to("cuda")),
    ),
    "a convolution on the CPU": (
        "device_error",
        "Move the model",
        lambda: nn.Conv1d(2, 2, 1)(ones(1, 2, 2)),
        lambda: nn.Conv1d(2, 2, 1).to("cuda")(ones(1, 2, 2)),
    ),
    "a first state on the CPU": (
        "device_error",
        "device=x.device",
        lambda: nn.GRU(2, 2).cuda()(ones(3, 2), torch.zeros(1, 2)),
        lambda: nn.GRU(2, 2).cuda()(ones(3, 2), torch.zeros(1, 2, device="cuda")),
    ),
    "a table on the CPU": (
        "device_error",
        "register_buffer",
        lambda: torch.ones(2)[ones(1).long()],
        lambda: ones(2)[ones(1).long()],
    ),
    "numpy": (
        "device_error",
        ".detach().float().cpu().numpy()",
        lambda: ones(2).numpy(),
        lambda: ones(2).detach().float().cpu().numpy(),
    ),
    "a second GPU": (
        "device_error",
        '"cuda"',
        lambda: ones(1).to("cuda:1"),
        lambda: ones(1).to("cuda"),
    ),
    "a generator": (
        "device_error",
        "torch.Generator(device)",
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
    ),
    "pinning": (
        "device_error",
        "CPU",
        lambda: ones(1).pin_memory(),
        lambda: torch.ones(1).pin_memory(),
    ),
    "lengths": (
        "device_error",
        "lengths.cpu()",
        lambda: pack(ones(2).long()),
        lambda: pack(ones(2).long().cpu()),
    ),
    "integers": (
        "dtype_error",
        ".double()",
        lambda: ones(2, 2).long() @ ones(2, 2).long(),
        lambda: (ones(2, 2).double() @ ones(2, 2).double()).long(),
    ),
    "fft": (
        "dtype_error",
        ".float()",
        lambda: torch.fft.rfft(ones(6).half()),
        lambda: torch.fft.rfft(ones(6).half().float()),
    ),
    "a norm": (
        "dtype_error",
        "norm(x.float()).to(x.dtype)",
        lambda: norm(ones(4).half()),
        lambda: norm(ones(4).half().float()).to(torch.half),
    ),
    "fp8 sizes": ("unsupported", "multiples of 16", lambda: fp8_product(24), fp8_product),
    "fp8 types": (
        "unsupported",
        "float8_e4m3fn",
        lambda: fp8_product(left=E5M2, right=E5M2),
        lambda: fp8_product(left=E5M2),
    ),
    "fp8 layout": ("unsupported", ".t()", lambda: fp8_product(by_columns=False), fp8_product),
    "eval mode": (
        "unsupported",
        "cudnn.flags(enabled=False)",
        lambda: recurrent_gradient(True),
        lambda: recurrent_gradient(False),
    ),
    "attention": ("unsupported", "SDPBackend.MATH", attend, lambda: attend(SDPBackend.MATH)),
    "determinism": (
        "unsupported",
        "warn_only=True",
        lambda: pool_gradient(False),
        lambda: pool_gradient(True),
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore")


def examine(call, gpu="h100"):
    model = nn.Sequential(Apply(lambda _: call()))
    with ampcourse.emulate_gpu(cuda=True, gpu=gpu):
        return ampcourse.diagnose(lambda: model(None), model, steps=1)


@pytest.mark.parametrize("name", CASES)
def test_a_refusal_is_a_finding_whose_cure_works(name):
    cause, words, call, cured = CASES[name]
    (finding,) = examine(call).findings
    assert (finding.cause, finding.module) == (cause, "0") and words in finding.fix
    assert "test_refusals.py" in finding.location
    report = examine(cured)
    assert not report.error and not report.findings


def test_fp8_on_an_older_card():
    assert "--gpu h100" in examine(fp8_product, "a100").findings[0].fix


def test_a_scaler_on_bf16_gradients_is_told_to_go():
    with ampcourse.emulate_gpu(cuda=True):
        model, scaler = nn.Linear(2, 2).cuda().bfloat16(), torch.amp.GradScaler()
        optimizer = torch.optim.SGD(model.parameters())

        def step():
            scaler.scale(model(ones(2).bfloat16()).sum()).backward()
            scaler.step(optimizer)

        (finding,) = ampcourse.diagnose(step, model, optimizer).findings
    assert finding.cause == "dtype_error" and "Leave out the GradScaler" in finding.fix


def test_lightning_refuses_to_clip_for_a_fused_optimizer():
    amp = pytest.importorskip("lightning.pytorch.plugins.precision.amp")
    optimizer = torch.optim.AdamW(nn.Linear(2, 2).parameters(), fused=True)
    precision = amp.MixedPrecision("bf16-mixed", "cpu")
    report = examine(lambda: precision.clip_gradients(optimizer, 1.0))
    assert report.findings[0].cause == "scaler_misuse" and "fused=False" in report.findings[0].fix
