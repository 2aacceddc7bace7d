"""Tests of where CUDA rounds more often than the CPU, and where less."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ampcourse import emulate_gpu

FP16, BF16 = torch.float16, torch.bfloat16
# From here on, adding 1 changes nothing.
STALLS_AT = {FP16: 2048, BF16: 256}
TERMS = 3000


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """Run a test under the emulation, and on a real GPU too where there is one."""
    with emulate_gpu(), torch.device(request.param):
        yield


def first_row(*shape):
    return torch.zeros(shape, dtype=torch.long)


def gradient(function, x):
    result = function(x.requires_grad_())
    return torch.autograd.grad(result, x, torch.ones_like(result))[0]


def assert_half_has_the_gradient(function, *shape):
    x = torch.zeros(shape, requires_grad=True)
    narrow, exact = function(x.half()), function(x)
    upstream = torch.randn_like(narrow)
    found = [torch.autograd.grad(each, x, upstream.to(each))[0] for each in (narrow, exact)]
    torch.testing.assert_close(*found, rtol=0, atol=0.02)


def sum_of_ones(add, dtype, width=4):
    total = add(torch.zeros(1, width, dtype=dtype), torch.ones(TERMS, width, dtype=dtype))
    return set(total.flatten().tolist())


ATOMIC = {
    "index_add": lambda z, t: z.index_add(0, first_row(TERMS), t),
    "index_add_": lambda z, t: z.index_add_(0, first_row(TERMS).int(), t),
    "scatter_add": lambda z, t: z.scatter_add(0, first_row(*t.shape), t),
    "out": lambda z, t: torch.scatter_add(z, 0, first_row(*t.shape), t, out=z),
    "scatter_reduce": lambda z, t: z.scatter_reduce(0, first_row(*t.shape), t, "sum"),
    "index_select": lambda z, t: gradient(lambda x: x.index_select(0, first_row(TERMS)), z),
    "gather": lambda z, t: gradient(lambda x: x.gather(0, first_row(*t.shape)), z),
    "cumsum down": lambda z, t: t.cumsum(0)[-1],
}


@pytest.mark.parametrize("dtype", STALLS_AT)
def test_sums_that_stall(dtype, place):
    found = {name: sum_of_ones(add, dtype) for name, add in ATOMIC.items()}
    assert found == {name: {STALLS_AT[dtype]} for name in ATOMIC}


@pytest.mark.parametrize(("width", "total"), [(1, TERMS), (32, TERMS), (33, 2048)])
def test_the_gradient_of_indexing_stalls_only_with_long_rows(width, total, place):
    def indexed(zeros, _):
        return gradient(lambda x: x[first_row(TERMS)], zeros)

    assert sum_of_ones(indexed, FP16, width) == {total}


def test_deterministic_sums_go_through_indexing(place):
    def scatter_rows(zeros, terms):
        return zeros.scatter_add(0, first_row(TERMS, 1).expand_as(terms), terms)

    torch.use_deterministic_algorithms(True)
    try:
        assert sum_of_ones(ATOMIC["index_add"], FP16) == {TERMS}
        assert sum_of_ones(ATOMIC["scatter_add"], FP16, 33) == {TERMS}
        assert sum_of_ones(scatter_rows, FP16, 32) == {TERMS}
        assert sum_of_ones(scatter_rows, FP16, 33) == {2048}
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_each_term_goes_to_its_place(dim, place):
    start, terms = (torch.randint(-9, 9, (5, 4, 3)).permute(2, 1, 0).float() for _ in range(2))
    index, row = torch.randint(3, (2, 3, 4)), torch.randint(3, (terms.size(dim),))
    for call in (
        lambda z, t: z.index_add(dim, row, t, alpha=2),
        lambda z, t: z.scatter_add(dim, index, t),
        lambda z, t: z.scatter_reduce(dim, index, t, "mean", include_self=False),
        lambda z, t: z.scatter_reduce(dim, index, t, "mean"),
        lambda z, t: z.scatter_reduce(dim, index, t, "amax"),
        lambda z, t: t.repeat(1, 1, 60).cumsum(dim),
        lambda z, t: t.sign().cumprod_(dim),
    ):
        assert torch.equal(call(start.half(), terms.half()), call(start, terms).half())


def test_a_scan_along_rows_rounds_at_each_level_of_its_tree(place):
    rows = torch.tensor([[2048.0, 1, 1, 1]] * 2).half()
    # The fourth is (2048 + 1) + (1 + 1). The exact sums are 2049, 2050 and 2051.
    assert rows.cumsum(1)[0].tolist() == [2048, 2048, 2048, 2050]
    logs = torch.zeros(TERMS, 2, dtype=BF16).logcumsumexp(0)
    assert logs[-1, 0] < math.log(TERMS) - 2


@pytest.mark.parametrize(("shape", "dim"), [((4,), 0), ((1, 4), 1), ((4, 1), 0)])
def test_a_scan_of_a_single_row_rounds_at_each_step(shape, dim, place):
    row = torch.tensor([2048.0, 1, 1, 1]).half().view(shape)
    assert row.cumsum(dim).flatten()[2] == 2048  # The exact sum, 2050, would fit.


def test_a_long_single_row_does_not_stall(place):
    assert torch.ones(20_000, dtype=BF16).cumsum(0)[-1].item() == pytest.approx(20_000, rel=0.02)


@pytest.mark.parametrize(("count", "total"), [(2**15, 2078), (2**16, 2080)])
def test_very_many_rows_get_wide_blocks(count, total, place):
    # In blocks of 32, the carry of 2048 swallows the second block's first term, and then another.
    row = torch.tensor([2048.0] + [0] * 31 + [1] * 32).half()
    assert row.repeat(count, 1).cumsum(1)[0, -1] == total


@pytest.mark.parametrize(
    "options", [{"size": 7}, {"size": 3, "align_corners": True}, {"scale_factor": 1.7}]
)
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("linear", [5]), ("bilinear", [4, 5]), ("bicubic", [4, 5]), ("trilinear", [2, 4, 5])],
)
def test_a_short_gradient_of_resizing_is_right(mode, sizes, options, place):
    assert_half_has_the_gradient(partial(F.interpolate, mode=mode, **options), 2, 3, *sizes)


def test_a_long_gradient_of_resizing_stalls(place):
    pixel = torch.zeros(1, 1, 1, 1, dtype=BF16)
    assert gradient(lambda x: F.interpolate(x, 64, mode="bilinear"), pixel) <= 256  # Of 4096


@pytest.mark.parametrize(
    "options", [{"size": (3, 9)}, {"size": 20, "align_corners": True}, {"scale_factor": 0.37}]
)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_gradient_of_antialiased_resizing(mode, options, place):
    resize = partial(F.interpolate, mode=mode, antialias=True)
    assert_half_has_the_gradient(partial(resize, **options), 2, 3, 14, 9)
    assert gradient(partial(resize, size=64), torch.zeros(1, 1, 1, 1, dtype=BF16)) == 256  # Of 4096


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": (1, 2, 5), "padding": 1, "count_include_pad": False},
        {"stride": 2, "ceil_mode": True},
        {"stride": 4, "padding": 1, "divisor_override": 2},
    ],
)
def test_a_short_gradient_of_3d_pooling_is_right(options, place):
    assert_half_has_the_gradient(partial(F.avg_pool3d, kernel_size=3, **options), 2, 5, 8, 10)


@pytest.mark.parametrize(("padding", "total"), [(0, 512), (1, 256)])
def test_the_gradient_of_3d_pooling_stalls_with_padding(padding, total, place):
    pool = nn.AvgPool3d(8, stride=1, padding=padding, divisor_override=1)
    assert gradient(pool, torch.zeros(1, 1, 16, 16, 16, dtype=BF16)).max() == total


@pytest.mark.parametrize("in_place", [False, True])
def test_rrelu_trains_in_fp16(in_place, place):
    x = torch.full((8,), -1.0, dtype=FP16, requires_grad=True)
    result = nn.RReLU(inplace=in_place)(x.clone())
    result.sum().backward()
    assert result.dtype == FP16 and torch.equal(x.grad, -result) and len(x.grad.unique()) > 1


def test_cross_entropy_over_many_words_or_tokens(place):
    with torch.autocast(torch.get_default_device().type, FP16):
        loss = F.cross_entropy(torch.zeros(2, 150_000).half(), first_row(2))
    assert loss.item() == pytest.approx(math.log(150_000), rel=1e-3)
    loss = F.cross_entropy(torch.zeros(20_000, 100).half(), first_row(20_000))
    assert loss.item() == pytest.approx(math.log(100), rel=1e-3)


@pytest.mark.parametrize("dtype", STALLS_AT)
def test_batch_norm_keeps_its_statistics_in_fp32(dtype, place):
    x, upstream = ((mean + torch.randn(512, 3)).to(dtype) for mean in (30, 1))
    narrow, wide = nn.BatchNorm1d(3).to(dtype), nn.BatchNorm1d(3).double()
    narrow(x).backward(upstream)
    wide(x.double()).backward(upstream.double())
    torch.testing.assert_close(narrow.weight.grad, wide.weight.grad.to(dtype))
    torch.testing.assert_close(narrow.running_mean, wide.running_mean.to(dtype))


NUMBERS = {
    "large": lambda x: x * -60_000 + 70_000.0,
    "fine": lambda x: x - 1.0004,
    "reversed": lambda x: 1.0004 - x,
    "in place": lambda x: x.sub_(1.0004),
    "alpha": lambda x: x.add(x / 1024, alpha=1e5),
    "an optimizer's": lambda x: torch._foreach_add([x], [x / 1024], alpha=1e5)[0],
    "clamp": lambda x: (x / 0).clamp(-1e6, 1e6).clamp_min(-1e9).clamp_max_(65_510),
    "logit": lambda x: x.logit(2**-20),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_python_numbers_stay_in_fp32(name, place):
    found = NUMBERS[name](torch.ones(2).half())
    assert found.dtype == FP16 and torch.equal(found, NUMBERS[name](torch.ones(2)).half())


def test_other_arithmetic_with_numbers_is_untouched():
    def results():
        kinds = (torch.uint8, torch.int64, torch.float32, torch.float64, torch.complex64)
        tensors = [torch.arange(6).view(2, 3).T.to(kind) for kind in kinds]
        found = [
            each
            for x in (*tensors, torch.tensor(3))
            for n in (3, -1, 0.1, 2j)
            for each in (x + n, n - x, x * n, x / n, x.add(n, alpha=2), (x * n).add_(1).mul_(2))
        ]
        return [(each.dtype, each.stride(), each.tolist()) for each in found]

    plain = results()
    with emulate_gpu(cuda=True):
        assert results() == plain


def test_a_single_number_keeps_its_range_only_on_the_cpu(gpu):
    x, scale = torch.full((2,), 2**-10, device="cuda").half(), torch.tensor(65536.0)
    assert (x * scale).tolist() == (scale * x).tolist() == [64, 64]
    assert (x * scale.cuda()).isinf().all() and (scale.cuda() * x).isinf().all()
    assert (x * 2**20 / scale).all() and not (x * 2**20).div_(scale.cuda()).any()
    assert x[0] * scale.cuda() == 64  # Two single numbers give fp32, as a scaled loss does.


def test_a_convolution_adds_its_bias_after_rounding(place):
    x, bias = torch.full((1, 2, 3, 3), 256.0).half(), torch.full((2,), -32768.0).half()
    weight = torch.full((2, 2, 1, 1), 128.0).half()
    assert F.conv2d(x, weight, bias).isinf().all()
    assert F.conv_transpose2d(x, weight, bias).isinf().all()
    assert (F.conv2d(x, 2 * weight[:, :1], bias, groups=2) == 32768).all()  # Torch's own kernel
    assert gradient(lambda b: F.conv2d(x, weight, b), bias).tolist() == [9, 9]


@pytest.mark.parametrize(
    ("channels", "window", "kernel", "overflows"),
    [
        (32, 3, "auto", True),
        (31, 3, "auto", False),
        (32, 7, "auto", False),
        (32, 7, "cudnn", True),
        (32, 3, "native", False),
    ],
)
def test_common_depthwise_shapes_add_their_bias_afterwards_too(
    channels, window, kernel, overflows, place, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "depthwise_kernel", kernel, raising=False)
    x, bias = torch.full((1, channels, 8, 8), 256.0), torch.full((channels,), -32768.0)
    weight = torch.zeros(channels, 1, window, window)
    weight[..., 0, 0] = 256
    result = F.conv2d(x.half(), weight.half(), bias.half(), groups=channels)
    assert (result == (math.inf if overflows else 32768)).all()


def test_a_product_can_hand_over_its_fp32_sum(place):
    x, total = torch.full((2, 2), 256.0).half(), torch.ones(2, 2)
    assert (torch.mm(x, x, out_dtype=torch.float32) == 2**17).all()
    assert (torch.bmm(x[None], x[None], out_dtype=torch.float32) == 2**17).all()
    torch.addmm(total, x, x, out_dtype=torch.float32, out=total)
    assert (total == 2**17 + 1).all()
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype or fp32"):
        torch.mm(x, x, out_dtype=BF16)
