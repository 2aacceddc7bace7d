"""The run has crashed with one of the errors by which a GPU or a framework refuses a call."""

import re
from typing import NamedTuple

from torch import nn
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Crash
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.report.sentences import first_line
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.sites import Phase, Site, frames_of, users_line


class Refusal(NamedTuple):
    pattern: str  # Of the error's message
    cause: Cause
    reason: str
    cure: str
    phase: Phase = "forward"
    op: str = ""  # For a refusal that comes from no single operation


REFUSALS = (
    Refusal(
        r"Expected all tensors to be on the same device|are not at the same device"
        r"|indices should be either on cpu"
        r"|Input type \(torch.cuda.\w+\) and \w+ type \(torch.\w+\)"
        r"|Input type \(torch.\w+\) and \w+ type \(torch.cuda.\w+\)",
        Cause.DEVICE_ERROR,
        "One call gets tensors from different devices.",
        "Move the model and each batch with .to(device), and assign a tensor's result: "
        "`batch = batch.to(device)`. Give a tensor that is made in forward `device=x.device`, and "
        "keep a constant one with register_buffer.",
    ),
    Refusal(
        r"can't convert cuda\S* device type tensor to numpy",
        Cause.DEVICE_ERROR,
        "NumPy can read only the CPU's memory.",
        "Write `.detach().float().cpu().numpy()`.",
    ),
    Refusal(
        r"invalid device ordinal",
        Cause.DEVICE_ERROR,
        "The machine has no GPU of that number.",
        'Write "cuda", or a number below torch.cuda.device_count(). The stand-in has one GPU for '
        "each rank.",
    ),
    Refusal(
        r"device type for generator but found",
        Cause.DEVICE_ERROR,
        "A generator can fill only tensors on its own device.",
        "Make it with `torch.Generator(device)`, on the device of the numbers that it draws.",
    ),
    Refusal(
        r"only dense CPU tensors can be pinned",
        Cause.DEVICE_ERROR,
        "The data is on the GPU already.",
        "Keep the dataset on the CPU, or give the DataLoader `pin_memory=False`.",
    ),
    Refusal(
        r"'lengths' argument should be a 1D CPU",
        Cause.DEVICE_ERROR,
        "The lengths of packed sequences stay on the CPU.",
        "Pass `lengths.cpu()`.",
    ),
    Refusal(
        r"_cuda\" not implemented for '(Long|Int|Short|Char|Byte)'|\"dot\" not implemented",
        Cause.DTYPE_ERROR,
        "CUDA has no matrix product of integers.",
        "Call .double() on both operands, which is exact up to 2**53, and .long() on the result.",
    ),
    Refusal(
        r"cuFFT only supports dimensions whose sizes are powers of two",
        Cause.DTYPE_ERROR,
        "The signal is in float16, and autocast does not widen it for an FFT.",
        "Call .float() on the FFT's input.",
        op="fft",
    ),
    Refusal(
        r"_scaled_mm is only supported on CUDA devices",
        Cause.UNSUPPORTED,
        "This GPU has no fp8 products.",
        "Train in 16 bits on it, or use a newer GPU. For the stand-in, that is `--gpu h100`.",
    ),
    Refusal(
        r"mat[12] .*be divisible by 16",
        Cause.UNSUPPORTED,
        "An fp8 product needs sizes that are multiples of 16.",
        "Pad the layer's sizes, and the number of tokens in a batch, to multiples of 16. Or keep "
        "this layer in 16 bits, in torchao with `module_filter_fn`.",
    ),
    Refusal(
        r"two Float8_e5m2 matrices",
        Cause.UNSUPPORTED,
        "One operand of an fp8 product must have the finer type.",
        "Cast one of them, mostly the weight, to torch.float8_e4m3fn.",
    ),
    Refusal(
        r"row-major and column-major matrices",
        Cause.UNSUPPORTED,
        "An fp8 product takes only one layout.",
        "Pass `left.contiguous()` and `right.t().contiguous().t()`.",
    ),
    Refusal(
        r"cudnn RNN backward can only be called in training mode",
        Cause.UNSUPPORTED,
        "In eval mode, cuDNN's recurrent layers keep nothing for a backward pass.",
        "Call model.train() before this forward pass. For gradients in eval mode, run it inside "
        "`with torch.backends.cudnn.flags(enabled=False):`.",
        phase="backward",
    ),
    Refusal(
        r"No available kernel|No viable backend for scaled_dot_product_attention",
        Cause.UNSUPPORTED,
        "None of the allowed attention kernels takes this GPU, type or mask. The warnings say why.",
        "Add SDPBackend.MATH to the list that sdpa_kernel gets, or leave the choice to torch.",
        op="scaled_dot_product_attention",
    ),
    Refusal(
        r"does not have a deterministic implementation",
        Cause.UNSUPPORTED,
        "On a GPU, this kernel adds its terms in any order.",
        "Write `torch.use_deterministic_algorithms(True, warn_only=True)`, or use another layer.",
    ),
    Refusal(
        r"does not allow for gradient clipping because it performs unscaling",
        Cause.SCALER_MISUSE,
        "A fused optimizer unscales the gradients inside its step. So they are still scaled when "
        "Lightning would clip them.",
        'Give the optimizer `fused=False`. Or use `precision="bf16-mixed"`, which has no scale.',
        phase="optimizer",
        op="clip_gradients",
    ),
)


def refusal_for(message: str) -> Refusal | None:
    return next((each for each in REFUSALS if re.search(each.pattern, message)), None)


class Refusals(Check):
    @override
    def on_crash(self, crash: Crash) -> Outcomes:
        message = first_line(str(crash.error))
        if not (refusal := refusal_for(message)):
            return
        if isinstance(crash.during, Operation):
            site = crash.during.site
        else:
            positions = frames_of(crash.error)
            callers = (frame.f_locals.get("self") for frame, _, _ in positions)
            modules = (caller for caller in callers if isinstance(caller, nn.Module))
            name = next((self.run.names[m] for m in modules if m in self.run.names), None)
            site = Site(self.run.step, refusal.phase, name, refusal.op, users_line(positions))
        wording = '{reason} The error says "{message}".'
        fact = Fact(wording, reason=refusal.reason, message=message)
        evidence = Evidence(refusal.cause, site, fact, remedy=Fact("{cure}", cure=refusal.cure))
        yield Harm(evidence, Severity.NONFINITE, step=max(site.step, 1))
