"""What the doctor costs on real models, against the plain step in the same run.

python benchmarks/doctor_at_size.py diagnose    # bf16 fine-tuning of distilgpt2, which it downloads
python benchmarks/doctor_at_size.py watch       # ResNet-18 under fp16 AMP
"""

import argparse
import sys
from contextlib import nullcontext
from functools import partial

import torch
from allocator import peak_bytes
from doctor import WATCHED_STEPS, Training, loop, seconds_a_step
from timing import describe_machine
from torch.nn.functional import cross_entropy
from wrappers import DEVICE

import ampcourse

DIAGNOSE_TIME, DIAGNOSE_MEMORY, WATCH_TIME = 10, 2.5, 1.5


def fine_tuning(batch_size: int, *, fused: bool) -> Training:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=fused)
    text = ampcourse.data.text()[: 1024 * batch_size]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False)
    batch = tokens.input_ids[0, : 128 * batch_size].view(batch_size, 128).to(DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()

    step()
    return model, optimizer, step


def held_bytes(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    states = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return sum(tensor.nbytes for tensor in (*model.parameters(), *states))


def measure_diagnose(batch_size: int, rounds: int) -> bool:
    holds = True
    print("| AdamW | Plain step | Time | Plain peak | Peak memory |\n" + "| --- " * 5 + "|")
    for fused in (False, True):
        model, optimizer, step = fine_tuning(batch_size, fused=fused)
        runs = {
            "plain": (partial(loop, step, 3, nullcontext), 3),
            "diagnose": (partial(ampcourse.diagnose, step, model, optimizer, steps=3), 3),
        }
        plain, examined = seconds_a_step(runs, rounds).values()
        peaks = []
        for run, _ in runs.values():
            optimizer.zero_grad()
            peaks.append(held_bytes(model, optimizer) + peak_bytes(run, DEVICE))
        print(
            f"| {'fused' if fused else 'plain'} | {plain:.2f} s | {examined / plain:.1f} | "
            f"{peaks[0] / 1e9:.2f} GB | {peaks[1] / peaks[0]:.2f} |"
        )
        holds &= examined <= DIAGNOSE_TIME * plain and peaks[1] <= DIAGNOSE_MEMORY * peaks[0]
    print(f"\nTargets: {DIAGNOSE_TIME} for time, {DIAGNOSE_MEMORY} for memory")
    return holds


def measure_watch(batch_size: int, rounds: int) -> bool:
    from torchvision.models import resnet18

    model = resnet18(num_classes=10).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    images, labels = (t.to(DEVICE) for t in ampcourse.data.mnist()[0][: 64 * batch_size])
    batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))

    def step() -> None:
        batches.append(batches.pop(0))
        inputs, targets = batches[0]
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype=torch.float16):
            loss = cross_entropy(model(inputs.expand(-1, 3, -1, -1)), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    watch = partial(ampcourse.watch, model, optimizer)
    runs = {
        "plain": (partial(loop, step, WATCHED_STEPS, nullcontext), WATCHED_STEPS),
        "watch": (partial(loop, step, WATCHED_STEPS, watch), WATCHED_STEPS),
    }
    plain, watched = seconds_a_step(runs, rounds).values()
    print(f"A step takes {plain:.2f} s, and {watched / plain:.2f} times that under watch.")
    print(f"Target: {WATCH_TIME}")
    return watched <= WATCH_TIME * plain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("diagnose", "watch"))
    parser.add_argument("--batch-size", type=int, help="4 for diagnose, and 32 for watch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"{describe_machine()}\n")
    measure, size = (measure_diagnose, 4) if arguments.what == "diagnose" else (measure_watch, 32)
    with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
        return 0 if measure(arguments.batch_size or size, arguments.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
