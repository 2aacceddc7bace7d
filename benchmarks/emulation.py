"""A forward and backward pass in 16 bits, with and without emulate_gpu, against plain fp32.

python benchmarks/emulation.py fp16
ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 python benchmarks/emulation.py bf16
"""

import argparse
import sys
from contextlib import nullcontext

import torch
from timing import Step, describe_machine, time_ratios
from torch import nn

import ampcourse
from ampcourse.models import MLP, SmallCNN, SmallTransformer

TARGET = 1.3
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def make_pass(
    model: nn.Module, batch_size: int, weights: torch.dtype, autocast: torch.dtype | None = None
) -> Step:
    images, labels = ampcourse.data.mnist()[0][:batch_size]
    model, images = model.to(weights), images.to(weights)

    def forward_and_backward() -> None:
        model.zero_grad()
        with torch.autocast("cpu", autocast) if autocast else nullcontext():
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()

    return forward_and_backward


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=DTYPES, nargs="?", default="fp16")
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()
    dtype, size = DTYPES[options.format], options.batch_size

    torch.manual_seed(0)
    print(f"{options.format}, batches of {size}. {describe_machine()}\n")
    print("| Model | fp32 | Emulated, 16-bit weights | Emulated, autocast | Native |")
    print("| --- | --- | --- | --- | --- |")
    worst = 0.0
    for build in (SmallCNN, MLP, SmallTransformer):
        seconds, ratios = time_ratios(
            {
                "fp32": (make_pass(build(), size, torch.float32), nullcontext),
                "weights": (make_pass(build(), size, dtype), ampcourse.emulate_gpu),
                "autocast": (make_pass(build(), size, torch.float32, dtype), ampcourse.emulate_gpu),
                "native": (make_pass(build(), size, dtype), nullcontext),
            },
            rounds=45 if build is MLP else 15,  # Its step is short, and its ratio the noisiest.
        )
        print(
            f"| {build.__name__} | {1000 * seconds:.1f} ms | {ratios['weights']:.2f} "
            f"| {ratios['autocast']:.2f} | {ratios['native']:.1f} |"
        )
        worst = max(worst, ratios["weights"], ratios["autocast"])
    print(f"\nWorst emulated ratio {worst:.2f}, target {TARGET}")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
