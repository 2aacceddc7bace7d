import pytest
import torch
from torch.nn import functional as F

from ampcourse.doctor.checks.dtype_error import DtypeError
from tests.doctor.checks.alone import alone, is_quiet, places
from tests.doctor.failures import HALF, net, train


def test_the_scaler_refuses_fp16_gradients_and_the_printed_line_cures_it():
    model = net()
    model.head.half()
    training = train(model, autocast=HALF, scale=256)
    (finding,) = alone(DtypeError, training).findings
    assert (finding.cause, finding.module) == ("dtype_error", "head.weight")
    assert "2 of the 4 trainable parameters are stored in float16" in finding.evidence
    exec(finding.fix.splitlines()[-1].strip(), {"model": model})
    assert is_quiet(alone(DtypeError, train(model, autocast=HALF, scale=256)))


def test_mismatched_operands_are_named():
    model = net()
    model.head.half()
    (finding,) = alone(DtypeError, train(model)).findings
    assert (finding.cause, finding.module) == ("dtype_error", "head")
    assert "head.weight is float16" in finding.evidence and "is float32" in finding.evidence


def test_a_loss_that_autocast_refuses(emulated):
    def loss(output):
        return F.binary_cross_entropy(output.sigmoid(), torch.ones(output.shape))

    (finding,) = alone(DtypeError, train(net(), loss, autocast=HALF, scale=256)).findings
    assert finding.cause == "dtype_error" and "BCEWithLogitsLoss" in finding.fix
    assert finding.code.startswith("return F.binary_cross_entropy")


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
def test_a_constant_that_torch_refuses(dtype):
    model = net(lambda x: x.masked_fill(x > 1, torch.finfo(torch.float32).min).softmax(-1))
    report = alone(DtypeError, train(model, autocast=dtype, scale=256))
    assert places(report) == [("overflow", "forward", "middle")]
    assert f"torch.finfo({dtype}).min" in report.findings[0].fix


def test_a_wrong_shape_is_not_put_down_to_types():
    report = alone(DtypeError, train(net(lambda x: x[:, :5]), weights=HALF))
    assert report.error and not report.findings


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_spectrum_in_16_bits_meets_complex_weights(emulated):
    weights = torch.randn(17, 17, dtype=torch.complex64)
    model = net(lambda x: torch.fft.irfft(torch.fft.rfft(x) @ weights))
    (finding,) = alone(DtypeError, train(model, autocast=HALF)).findings
    assert finding.module == "middle" and "is complex32" in finding.evidence
