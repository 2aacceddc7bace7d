import torch

import ampcourse
from ampcourse.tracing.tf32 import Switch, tf32_switch, without_tf32


def test_by_default_only_a_gpus_fp32_convolution_has_tf32():
    with ampcourse.emulate_gpu(cuda=True):
        x = torch.ones(2, device="cuda")
        assert tf32_switch("convolution", [x]) is Switch.CUDNN
        assert tf32_switch("convolution", [x.half()]) is None
        assert tf32_switch("convolution", [x.cpu()]) is None
        assert tf32_switch("mm", [x]) is None


def test_a_product_without_tf32_keeps_all_digits():
    fine = 1 + 2**-15
    with ampcourse.emulate_gpu(cuda=True):
        x = torch.full((1, 2, 1, 1), fine, device="cuda")
        arguments = {"input": x, "weight": torch.ones(2, 2, 1, 1, device="cuda")}
        assert torch.conv2d(**arguments).flatten().tolist() == [2, 2]
        assert without_tf32(torch.conv2d, arguments).flatten().tolist() == [2 * fine] * 2
