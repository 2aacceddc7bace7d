"""The most memory that tensors hold at once, by the allocator's own events."""

import gc
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from ampcourse.planning.recipes import Recipe


def peak_bytes(run: Callable[[], object], device: str = "cpu") -> int:
    """The most tensor memory that `run` holds at once, beyond what was there before it."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        recording.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    changes = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    held = peak = 0
    for change in changes:
        held += change["args"]["Bytes"]
        peak = max(peak, held)
    return peak


def peak_of_training(
    build: Callable[[], nn.Module],
    loss_of: Callable[[nn.Module], torch.Tensor],
    recipe: Recipe,
    device: str = "cpu",
) -> int:
    """Return the peak bytes of two real AdamW steps. Only the second has the state throughout."""

    def train() -> None:
        model = build().to(recipe.weights)
        optimizer = recipe.wrap(torch.optim.AdamW(model.parameters()))
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device, recipe.autocast, enabled=bool(recipe.autocast)):
                loss = loss_of(model)
            loss.backward()
            optimizer.step()

    return peak_bytes(train, device)
