"""Checks and hints for lesson 8."""

import contextlib
import copy
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_tensor,
    close,
    describe,
    device_type,
    expect,
    forbid,
    joined,
    require,
    seeds,
)
from ampcourse.precision.opt_levels import level_policy
from ampcourse.precision.torch_amp import TorchAMPOptimizer
from ampcourse.training.experiment import Experiment
from ampcourse.training.yaml_reader import ConfigError

CHECKS = Checks()
LIBRARY = (
    "TorchAMPModel",
    "TorchAMPLoss",
    "TorchAMPOptimizer",
    "convert_to_torch_amp",
    "initialize",
)


@CHECKS.add(
    Exercise("level_settings", "The table of levels", points=2, minutes=10),
    "Write the four levels' dictionaries from the list above, then apply the overrides to a copy.",
    "False is an override too. Test `is not None`, and not whether the value is true.",
)
def level_settings(answer: Answer) -> None:
    forbid(answer, *LIBRARY, "level_policy")
    overridden: list[tuple[str, dict[str, Any]]] = [
        ("O3", {"master_weights": True, "loss_scale": "dynamic"}),
        ("O1", {"loss_scale": 128.0}),
        ("O0", {"master_weights": False}),
        ("O2", {"keep_batchnorm_fp32": False}),
        ("O2", {"master_weights": False}),
    ]
    levels: list[tuple[str, dict[str, Any]]] = [(f"O{n}", {}) for n in range(4)]
    for position, (level, overrides) in enumerate(levels + overridden + levels):
        policy, got = level_policy(level, **overrides), answer(level, **overrides)
        right = {
            "weights": policy.weights or torch.float32,
            "autocast": policy.autocast is not None,
            "keep_batchnorm_fp32": bool(policy.float_norms),
            "master_weights": policy.master_weights,
            "loss_scale": policy.loss_scale,
        }
        require(
            isinstance(got, dict) and got.keys() == right.keys(),
            f"The result should be a dictionary with exactly the keys {', '.join(right)}.",
        )
        for key, value in right.items():
            why = (
                " An earlier call's override has changed your table."
                if position >= len(levels + overridden)
                else ""
            )
            if key in overrides:
                why = " Any override that is not None counts, and False is not None."
            require(
                got[key] == value,
                f'For {level} with {overrides or "no overrides"}, "{key}" should be {value!r}, '
                f"not {got[key]!r}.{why}",
            )
    refused = [("01", {}), ("O1", {"master_weights": True}), ("O1", {"keep_batchnorm_fp32": False})]
    for level, overrides in refused:
        with contextlib.suppress(ValueError):
            with contextlib.suppress(KeyError):
                answer(level, **overrides)
            require(
                False,
                f'"{level}" with {overrides or "a zero for the letter O"} should raise ValueError.',
            )


class _TwoInputs(nn.Linear):
    def forward(self, input: torch.Tensor, shift: float = 0, gain: float = 1) -> torch.Tensor:
        return super().forward(input * gain + shift)


@CHECKS.add(
    Exercise("AmpModel", "Wrap the model", points=2, minutes=5),
    "In forward, open an autocast block and call self.model(*args, **kwargs) in it. The device "
    "type is next(self.parameters()).device.type.",
    "The other two methods only have to hand the call on to self.model.",
    also_on_a_gpu=True,
)
def amp_model(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for _ in seeds(2):
        plain, other, x = _TwoInputs(4, 3), _TwoInputs(4, 3), torch.randn(5, 4)
        for each in (plain, other):
            each.register_buffer("mean", torch.randn(1))  # lstrip("model.") would leave "an".
            each.model = nn.Linear(2, 2, bias=False)
        model = answer(plain)
        output = as_tensor(model(x, 1.0, gain=3.0))
        require(plain.weight.dtype == torch.float32, "The weights have to stay float32.")
        require(output.dtype == torch.float16, f"The output is {output.dtype}, not float16.")
        require(output.requires_grad, "Gradients cannot reach the weights through the output.")
        with torch.autocast(device_type(), torch.float16):
            right = plain(x, 1.0, gain=3.0)
            dropped = {"The keyword arguments are not passed on.": plain(x, 1.0)}
        expect(output, right, "The output is not the model's under autocast.", dropped)
        state, keys = model.state_dict(), list(plain.state_dict())
        require(isinstance(state, dict), f"state_dict should give a dict, not {describe(state)}.")
        require(
            state.keys() != {key.replace("model.", "") for key in keys},
            'This model has a part of its own called `model`, and its key "model.weight" has lost '
            'that name. Only the wrapper\'s prefix may go, and not every "model." in a key.',
        )
        require(
            state.keys() == set(keys),
            f"The state dict should have the plain keys, a buffer's too: {keys}. It has "
            f"{list(state)}.",
        )
        model.load_state_dict(other.state_dict())
        require(
            close(joined(plain.state_dict().values()), joined(other.state_dict().values())),
            "load_state_dict did not load all the weights and buffers.",
        )


@CHECKS.add(
    Exercise("AmpLoss", "Wrap the loss", points=1, minutes=3),
    "It is AmpModel's forward, with the device type from output.device.type.",
    "Pass on `output` as well as *args and **kwargs, and return the result.",
    also_on_a_gpu=True,
)
def amp_loss(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for _ in seeds(2):
        output, target = (torch.rand(2, 1000) * torch.tensor([[30], [1]])).half()
        got = as_tensor(answer(F.mse_loss)(output, target, reduction="sum"))
        right = (output.double() - target).square().sum()
        mistakes = {
            "It overflowed, so the loss did not run under autocast.": math.inf,
            "The keyword arguments are not passed on.": right / 1000,
        }
        expect(got, right, f"A summed squared error should be {right:.0f}.", mistakes, rtol=1e-3)
        trained = answer(F.mse_loss)(output.clone().requires_grad_(), target)
        require(trained.requires_grad, "Gradients cannot flow back from the loss.")
        product = answer(torch.matmul)(torch.eye(2), torch.eye(2))
        require(
            product.dtype == torch.float16,
            "A matrix product in the loss should run in float16. Use fp16 autocast, not a cast.",
        )


@CHECKS.add(
    Exercise("AmpOptimizer", "Wrap the optimizer", points=3, minutes=8),
    "Each method is one to four lines of lesson 6's loop, with self.scaler and self.optim.",
    "Unscale before clipping. In step, compare get_scale() before the step and after the update: "
    "it falls only after a skip.",
)
def amp_optimizer(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for clips in (False, True):
        model = nn.Linear(4, 3)
        twin = copy.deepcopy(model)
        scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
        own = answer(torch.optim.SGD(model.parameters(), 0.5), scaler)
        reference = TorchAMPOptimizer(
            torch.optim.SGD(twin.parameters(), 0.5), 1024.0, growth_interval=2
        )
        for factor in (1.0, 1.0, math.inf, 1.0):
            x, gradients, scale = torch.randn(5, 4), [], reference.scaler.get_scale()
            for each, optimizer in ((model, own), (twin, reference)):
                optimizer.zero_grad()
                optimizer.backward(each(x).square().sum() * factor)
                gradients.append(joined(w.grad for w in each.parameters() if w.grad is not None))
                if clips:
                    optimizer.clip_grad_norm(each, 0.3)
                optimizer.step()
            require(
                not math.isfinite(factor) or close(gradients[0], scale * gradients[1], atol=0.1),
                "After backward, the gradients should be scaled.",
            )
            cause = (
                "Unscale before you clip, and clip the norm."
                if clips
                else "Step through the scaler."
            )
            problem = (
                f"{'With' if clips else 'Without'} clipping, the weights moved wrongly. {cause}"
            )
            expect(joined(model.parameters()), joined(twin.parameters()), problem, atol=1e-5)
            require(
                scaler.get_scale() == reference.scaler.get_scale(),
                "The scale has not been adjusted. step should update the scaler too.",
            )
            require(
                own.step_was_skipped == reference.step_was_skipped,
                f"step_was_skipped should be {reference.step_was_skipped} here. Set it at every "
                "step. scaler.step's result does not tell, and the scale can also grow.",
            )


@CHECKS.add(
    Exercise("my_config", "Write a config", points=2, minutes=6),
    "Copy the config above, and change it one requirement at a time.",
    "Which level has 16-bit weights, BatchNorm in fp32 and masters? Put the dtype beside it.",
    "128 examples are 4 batches of 32. That number and the norm go into stage_params.",
)
def my_config(answer: Answer) -> None:
    text = answer()
    require(isinstance(text, str), f"The result should be the text, but is {describe(text)}.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config")
        path.write_text(text, encoding="utf-8")
        try:
            experiment = Experiment([path], {})
        except ConfigError as error:
            require(False, str(error).replace(str(path), "Your config"))
    stage = experiment.stages[0]
    settings, policy = stage.settings, stage.settings.policy
    criterion, optimizer, _ = stage.build(experiment.model)
    for what, got, right, advice in (
        ("model", type(experiment.model).__name__, "SmallCNN", ""),
        (
            "weights' type",
            policy.weights or torch.float32,
            torch.bfloat16,
            " It takes a level that converts them, and a dtype.",
        ),
        ("use of master weights", policy.master_weights, True, ""),
        ("use of fp32 for BatchNorm", bool(policy.float_norms), True, ""),
        ("batch size", stage.loaders["train"].batch_size, 32, ""),
        (
            "number of batches in a step",
            settings.accumulation_steps,
            4,
            " It counts batches, not examples.",
        ),
        ("limit of the gradients' norm", settings.max_grad_norm, 1, ""),
        ("number of epochs", sum(s.settings.num_epochs for s in experiment.stages), 2, ""),
        ("criterion", type(criterion).__name__, "CrossEntropyLoss", ""),
        ("optimizer", type(optimizer).__name__, "Adam", ""),
        ("learning rate", optimizer.defaults["lr"], 0.001, ""),
    ):
        require(
            got == right, f"The {what} should be {right}, and in your config it is {got}.{advice}"
        )
