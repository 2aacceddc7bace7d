"""A tiny training, and the lines that each helper adds to it."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse import amp

FP16, BF16 = torch.float16, torch.bfloat16
BATCH, EPOCHS, MAX_NORM = 8, 2, 0.3


class Net(nn.Module):
    def __init__(self, checkpoints, autocast):
        super().__init__()
        self.first, self.middle = nn.Linear(6, 16), nn.Linear(16, 16, bias=False)
        self.last = nn.Linear(16, 1)
        self.checkpoints, self.autocast = checkpoints, autocast

    def block(self, hidden, gain):
        """The gain changes nothing in fp32. A large one overflows in fp16."""
        return (self.middle(hidden * gain) / gain).tanh()

    def forward(self, x, gain, labels):
        x, gain = (each.to(self.first.weight.dtype) for each in (x, gain))
        with torch.autocast("cpu", self.autocast) if self.autocast else nullcontext():
            hidden = self.first(x).tanh()
            if self.checkpoints:
                hidden = checkpoint(self.block, hidden, gain, use_reentrant=False)
            else:
                hidden = self.block(hidden, gain)
            return {"loss": (self.last(hidden).float() - labels.float()).square().mean() / 4}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def rows(gain):
    """One row has the gain, so that on two ranks only one overflows, and not in the first step."""
    draw = torch.Generator().manual_seed(0)
    inputs = torch.randn(8 * BATCH * world_size(), 6, generator=draw)
    return [
        {
            "x": x,
            "gain": torch.tensor([gain if number == 5 * BATCH else 1.0]),
            "labels": 2 + x[:2].sum(0, keepdim=True),
        }
        for number, x in enumerate(inputs)
    ]


class Helper:
    """The base of the helpers. It adds nothing, and gives the training that others are held to."""

    autocast, gain = None, 1.0
    has_own_backward = False  # A framework that calls `loss.backward()` has to be refused.
    refuses_stock_clipping = False

    def build(self, checkpoints, seed=0):
        torch.manual_seed(seed)
        model = Net(checkpoints, self.autocast)
        return self.wrap(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.8))

    def wrap(self, model, optimizer):
        return model, optimizer

    def backward(self, loss, optimizer):
        optimizer.backward(loss) if self.has_own_backward else loss.backward()

    def around_loop(self, model, optimizer):
        return nullcontext()

    def callbacks(self, integration):
        return []


class TorchAmp(Helper):
    def __init__(self, dtype):
        self.dtype, self.has_own_backward = dtype, dtype == FP16

    def wrap(self, model, optimizer):
        config = {"dtype": self.dtype, "init_scale": 1024}
        return ampcourse.convert_to_torch_amp(model, optimizer, None, config)[:2]


class Apex(Helper):
    def __init__(self, level, dtype):
        self.level, self.dtype, self.has_own_backward = level, dtype, dtype == FP16

    def wrap(self, model, optimizer):
        options = {"opt_level": self.level, "dtype": self.dtype, "max_loss_scale": 1024}
        return amp.initialize(model, optimizer, **options)

    def backward(self, loss, optimizer):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()


class NarrowWeights(Helper):
    def __init__(self, wrapper, dtype, **options):
        self.wrapper, self.dtype, self.options = wrapper, dtype, options
        self.has_own_backward = dtype == FP16
        self.refuses_stock_clipping = dtype == FP16 and wrapper is not ampcourse.MasterWeights

    def wrap(self, model, optimizer):
        scale = 1024 if self.dtype == FP16 else None
        optimizer = self.wrapper(optimizer, scale, **self.options)
        return model.to(self.dtype), optimizer


class Unguarded(Helper):
    autocast, gain = FP16, 1e6


class Planned(Unguarded):
    def wrap(self, model, optimizer):
        ampcourse.set_precision(model, ["middle", "last"], torch.float32)
        return model, optimizer


class Guarded(Unguarded):
    def around_loop(self, model, optimizer):
        return ampcourse.Guard(model).attach()

    def callbacks(self, integration):
        return [integration.GuardCallback()]


class Watched(Helper):
    autocast = BF16

    def around_loop(self, model, optimizer):
        return ampcourse.watch(model, optimizer)

    def callbacks(self, integration):
        return [integration.DoctorCallback()]


HELPERS = {
    "convert_to_torch_amp fp16": TorchAmp(FP16),
    "convert_to_torch_amp bf16": TorchAmp(BF16),
    "O1 fp16": Apex("O1", FP16),
    "O2 fp16": Apex("O2", FP16),
    "O2 bf16": Apex("O2", BF16),
    "MasterWeights fp16": NarrowWeights(ampcourse.MasterWeights, FP16),
    "MasterWeights bf16": NarrowWeights(ampcourse.MasterWeights, BF16),
    "KahanUpdates fp16": NarrowWeights(ampcourse.KahanUpdates, FP16),
    "KahanUpdates bf16": NarrowWeights(ampcourse.KahanUpdates, BF16),
    "StochasticUpdates bf16": NarrowWeights(ampcourse.StochasticUpdates, BF16, state_dtype=BF16),
    "set_precision": Planned(),
    "Guard": Guarded(),
    "watch": Watched(),
}
