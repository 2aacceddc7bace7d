"""Step time and memory of fp32, fp16 AMP, bf16 AMP and O2 on this machine.

python benchmarks/recipes.py
"""

from contextlib import nullcontext

import torch
from timing import Step, describe_machine, paired_ratios
from wrappers import BATCH_SIZE, DEVICE, apex, fresh, torch_amp, usual_step

import ampcourse
from ampcourse.course.checking import recording_saved_tensors
from ampcourse.models import SmallCNN, SmallTransformer

# These go through the wrappers, whose cost is part of what is measured.
STEPS = {
    "fp32": lambda model, optimizer: usual_step(model, optimizer, torch.Tensor.backward),
    "fp16 AMP": lambda *pair: torch_amp(*pair, torch.float16),
    "bf16 AMP": lambda *pair: torch_amp(*pair, torch.bfloat16),
    "O2": lambda *pair: apex(*pair, torch.float16, "O2"),
}


def saved_bytes(step: Step) -> int:
    """What one forward pass keeps for the backward pass, including the weights that it reads."""
    with recording_saved_tensors() as saved:
        step()
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in saved}
    return sum(storage.nbytes() for storage in storages.values())


def cuda_peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    for _ in range(20):
        step()
    return torch.cuda.max_memory_allocated()


def main() -> None:
    on_gpu = DEVICE == "cuda"
    print(f"Batches of {BATCH_SIZE}, Adam, on {DEVICE}. {describe_machine()}\n")
    print("| Model | Recipe | Step time | Saved for backward | CUDA peak |\n|" + " --- |" * 5)
    with nullcontext() if on_gpu else ampcourse.emulate_gpu():
        for build in (SmallCNN, SmallTransformer):
            seconds, times = paired_ratios(
                lambda build=build: {name: make(*fresh(build)) for name, make in STEPS.items()}
            )
            saved = {name: saved_bytes(make(*fresh(build))) for name, make in STEPS.items()}
            for name, make in STEPS.items():
                peak = (
                    f"{cuda_peak_bytes(make(*fresh(build))) / 1e6:.0f} MB" if on_gpu else "no GPU"
                )
                print(
                    f"| {build.__name__} | {name} | {times[name]:.2f} "
                    f"({1000 * seconds * times[name]:.1f} ms) "
                    f"| {saved[name] / saved['fp32']:.2f} ({saved[name] / 1e6:.1f} MB) | {peak} |"
                )


if __name__ == "__main__":
    main()
