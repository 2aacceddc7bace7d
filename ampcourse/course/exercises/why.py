"""Checks and hints for lesson 0."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    device_type,
    expect,
    forbid,
    joined,
    require,
)

CHECKS = Checks()


@CHECKS.add(
    Exercise("mixed_step", "Turn it on", points=1, minutes=4),
    "Start from `autocast_step` above. This model's logits need no `flatten`.",
    "The order is: zero_grad, the loss inside the `with` block, and then, outside it, backward and "
    "the optimizer's step. Return `loss.item()`.",
    also_on_a_gpu=True,
)
def mixed_step(answer: Answer) -> None:
    forbid(answer)
    model = nn.Linear(6, 3)
    reference = copy.deepcopy(model)
    optimizer, reference_optimizer = (
        torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)
    )
    computed_in, updated_inside = [], []
    model.register_forward_hook(lambda layer, inputs, logits: computed_in.append(logits.dtype))
    optimizer.register_step_pre_hook(lambda *_: updated_inside.append(_is_autocasting()))
    backward_inside: list[bool] = []
    model.weight.register_hook(lambda _: backward_inside.append(_is_autocasting()))

    for step in (1, 2, 3):
        inputs, labels = torch.randn(16, 6), torch.randint(3, (16,))
        returned = answer(model, optimizer, inputs, labels)
        require(
            model.weight.dtype == torch.float32,
            f"The weights are now {model.weight.dtype}. Leave them in fp32, and use autocast.",
        )
        require(computed_in, "The model was never run.")
        require(
            computed_in[-1] != torch.float32,
            "The model computed in torch.float32. Run it inside "
            "`with torch.autocast(inputs.device.type, dtype=torch.bfloat16):`. Autocast acts only "
            "on the kind of device that it is given, so take that from `inputs`.",
        )
        require(
            computed_in[-1] == torch.bfloat16,
            f"The model computed in {computed_in[-1]}. Give autocast `dtype=torch.bfloat16`.",
        )
        require(len(backward_inside) == step, "Call `backward()` on the loss, once in each step.")
        require(len(updated_inside) == step, "Call `optimizer.step()`, once in each step.")
        require(
            not any(backward_inside + updated_inside),
            "Only the forward pass and the loss belong inside the `with` block. Move backward and "
            "the optimizer's step back to the left.",
        )
        require(
            not isinstance(returned, torch.Tensor),
            "Return the loss as a Python number: `.item()` takes it out of the tensor.",
        )

        reference_optimizer.zero_grad()
        with torch.autocast(device_type(), torch.bfloat16):
            logits = reference(inputs)
            loss = F.cross_entropy(logits, labels)
        loss.backward()
        reference_optimizer.step()
        # Autocast may round the log-probabilities, which an answer that calls .float() avoids.
        number = as_number(returned, "The loss")
        expect(number, loss.item(), f"Step {step} returned another loss than its own.", rtol=0.02)
        require(
            number != torch.tensor(number).bfloat16().item() or number == loss.item(),
            "The loss was rounded to bf16. Compute it inside the `with` block, where autocast "
            "gives it 32 bits.",
        )
        expect(
            joined(model.parameters()),
            joined(reference.parameters()),
            f"Step {step} moved the weights wrongly.",
            otherwise="Are the last step's gradients cleared with `optimizer.zero_grad()`, before "
            "the backward pass?",
            atol=0.005,
        )


def _is_autocasting() -> bool:
    return torch.is_autocast_enabled(device_type())
