"""One training, written by hand with autocast and GradScaler, and through each interface."""

import io
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

import ampcourse
from ampcourse import amp

OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9),
    "adam": lambda groups: torch.optim.Adam(groups, 0.01),
    "foreach": lambda groups: torch.optim.AdamW(groups, 0.01, foreach=True),
    "fused": lambda groups: torch.optim.Adam(groups, 0.01, fused=True),
}


@dataclass
class Recipe:
    """The settings of one test training.

    In `history`, a dot is an ordinary step, x overflows, and r resumes before a step.
    """

    history: str = "..x...xx.r..x.r..."
    optimizer: str = "adam"
    micro_batches: int = 1
    max_norm: float = 0.0
    penalty: bool = False
    dtype: torch.dtype = torch.float16
    device: str = "cpu"


class Net(nn.Module):
    """A model with a norm, a tied weight, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.tied, self.unused = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.tied(self.frozen(self.norm(self.first(x)).relu())).tanh())


def build(recipe, seed=0):
    torch.manual_seed(seed)
    model = Net().to(recipe.device)
    weights = list(model.parameters())
    groups = [{"params": weights[:3]}, {"params": weights[3:], "weight_decay": 0.1}]
    return model, OPTIMIZERS[recipe.optimizer](groups)


def steps(recipe):
    """Yield each step's event and its micro-batches of (inputs, labels, factor on the loss)."""
    draw = torch.Generator().manual_seed(1)
    for event in recipe.history:
        factors = [math.inf if event == "x" else 1.0] + [1.0] * (recipe.micro_batches - 1)
        yield (
            event,
            [
                (
                    torch.randn(16, 8, generator=draw).to(recipe.device),
                    torch.randint(3, (16,), generator=draw).to(recipe.device),
                    factor / recipe.micro_batches,
                )
                for factor in factors
            ],
        )


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def with_penalty(loss, model, scaler):
    weights = [model.head.weight]
    (scaled,) = torch.autograd.grad(scaler.scale(loss), weights, create_graph=True)
    return loss + 0.1 * (scaled / scaler.get_scale()).square().sum()


def by_hand(recipe, **scaling):
    """Never interrupted, so a resumed run has to end where this one does."""
    model, optimizer = build(recipe)
    scaler = torch.amp.GradScaler(recipe.device, enabled=recipe.dtype == torch.float16, **scaling)
    skipped = []
    for _, batches in steps(recipe):
        optimizer.zero_grad()
        for x, y, factor in batches:
            with torch.autocast(recipe.device, recipe.dtype):
                loss = F.cross_entropy(model(x).float(), y) * factor
            scaler.scale(with_penalty(loss, model, scaler) if recipe.penalty else loss).backward()
        if recipe.max_norm:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), recipe.max_norm)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped.append(scaler.get_scale() < before)
    return model.state_dict(), scaler.get_scale(), skipped


def _through_wrappers(recipe, wrap, backward, clip):
    (model, optimizer), skipped = wrap(*build(recipe)), []
    for event, batches in steps(recipe):
        if event == "r":
            saved = through_a_file([model.state_dict(), optimizer.state_dict()])
            model, optimizer = wrap(*build(recipe, seed=7))
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        for x, y, factor in batches:
            loss = F.cross_entropy(model(x).float(), y) * factor
            backward(
                with_penalty(loss, model, optimizer.scaler) if recipe.penalty else loss, optimizer
            )
        if recipe.max_norm:
            clip(model, optimizer)
        optimizer.step()
        skipped.append(optimizer.step_was_skipped)
    return model.state_dict(), optimizer.scaler.get_scale(), skipped


def with_torch_amp(recipe, **scaling):
    config = {"dtype": recipe.dtype, **scaling}
    return _through_wrappers(
        recipe,
        lambda model, optimizer: ampcourse.convert_to_torch_amp(model, optimizer, None, config)[:2],
        lambda loss, optimizer: optimizer.backward(loss),
        lambda model, optimizer: optimizer.clip_grad_norm(model, recipe.max_norm),
    )


def apex_backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def with_apex(recipe, level):
    return _through_wrappers(
        recipe,
        lambda model, optimizer: amp.initialize(
            model, optimizer, opt_level=level, dtype=recipe.dtype
        ),
        apex_backward,
        lambda _, optimizer: nn.utils.clip_grad_norm_(
            amp.master_params(optimizer), recipe.max_norm
        ),
    )


def o2_reference(recipe):
    """O2 from its definition, with neither ampcourse nor GradScaler: an fp32 twin is stepped."""
    (twin, optimizer), (model, _) = build(recipe), build(recipe)
    for layer in model.children():
        if layer is not model.norm:
            layer.half()
    pairs, scale, skipped = (
        list(zip(model.parameters(), twin.parameters(), strict=True)),
        2.0**16,
        [],
    )
    for _, batches in steps(recipe):
        optimizer.zero_grad()
        for x, y, factor in batches:
            model.zero_grad()
            (F.cross_entropy(model(x.half()).float(), y) * factor * scale).backward()
            for weight, master in pairs:
                if weight.grad is not None:
                    true = weight.grad.float() / scale
                    master.grad = true if master.grad is None else master.grad + true
        skipped.append(not all(m.grad.isfinite().all() for _, m in pairs if m.grad is not None))
        if skipped[-1]:
            scale /= 2
            continue
        if recipe.max_norm:
            nn.utils.clip_grad_norm_(twin.parameters(), recipe.max_norm)
        optimizer.step()
        for weight, master in pairs:
            weight.data.copy_(master)
    return model.float().state_dict(), scale, skipped


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
