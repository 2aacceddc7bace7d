"""Audit five pretrained models of different kinds, and try each plan on other batches.

python benchmarks/audits.py [NAME ...]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from timing import describe_machine
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

import ampcourse
from ampcourse.integrations.text_models import TextTask
from ampcourse.planning.audits import percent

LARGEST_T5_PLAN = 0.05
Case = tuple[nn.Module, Callable[..., torch.Tensor], list[Any]]


def on_text(name: str) -> Case:
    task = TextTask(name, inference=False, in_fp32=True)
    return task.model, task.loss_of, task.batches(ampcourse.data.text(), 4, 64)


def on_digits(name: str) -> Case:
    """Returns the start of a fine-tuning: a new head, and BatchNorm in training mode."""
    import timm

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(name, pretrained=True, num_classes=10).to(device)
    images, labels = (tensor.to(device) for tensor in ampcourse.data.mnist()[0][:32])
    images = interpolate(images, size=128, mode="bilinear").expand(-1, 3, -1, -1)
    batches = list(zip(images.split(8), labels.split(8), strict=True))
    return model, lambda model, batch: cross_entropy(model(batch[0]), batch[1]), batches


CASES = {
    "distilbert/distilgpt2": on_text,
    "google/flan-t5-small": on_text,
    "distilbert/distilbert-base-uncased": on_text,
    "cross-encoder/ms-marco-MiniLM-L6-v2": on_text,
    "resnet18.a1_in1k": on_digits,
}


def main() -> int:
    print(f"{describe_machine()}\n")
    print("| Model | Format | Verdict | Outputs | Answers | Gradients | Plan | Other batches | s |")
    print("|" + " --- |" * 9)
    holds = True
    for name in sys.argv[1:] or CASES:
        model, loss_of, batches = CASES[name](name)
        for format in ("fp16", "bf16"):
            started = time.perf_counter()
            result = ampcourse.audit(model, loss_of, format, batches=batches[:2])[format]
            seconds, again = time.perf_counter() - started, ""
            if result.plan:
                for layer, dtype in result.plan.items():
                    ampcourse.set_precision(model, layer, dtype)
                again = ampcourse.audit(model, loss_of, format, batches=batches[2:], margin=1)
                again = again[format].verdict
                ampcourse.set_precision(model, list(result.plan), None)
            errors = result.output_error, result.changed_answers, result.gradient_error
            shares = map(percent, (*errors, result.planned_share))
            row = name, format, result.verdict, *shares, again, f"{seconds:.0f}"
            print(f"| {' | '.join(row)} |", flush=True)
            if (name, format) == ("google/flan-t5-small", "fp16"):
                holds = again == "safe" and result.planned_share < LARGEST_T5_PLAN
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
