"""Checks and hints for lesson 20."""

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tensor,
    as_tuple,
    describe,
    device_type,
    expect,
    forbid,
    require,
    seeds,
)
from ampcourse.models import SmallGPT
from ampcourse.numerics.formats import SIXTEEN_BITS

CHECKS = Checks(also_on_a_gpu=True)


def _picked(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return values.gather(2, tokens[..., None])[..., 0]


def _shaped(value: object, shape: torch.Size, advice: str) -> torch.Tensor:
    result = as_tensor(value)
    require(
        result.shape == shape,
        f"The result should have the shape {tuple(shape)}, but is {describe(result)}. {advice}",
    )
    return result


class _Table(nn.Embedding):
    """A model whose logits are the same whichever other tokens it is given, even in 16 bits."""

    def forward(self, tokens: torch.Tensor, start: int = 0, cache: None = None) -> torch.Tensor:
        return super().forward(tokens)


@CHECKS.add(
    Exercise("score_tokens", "Score a text in one pass", points=2, minutes=8),
    "The guess for the first token after the prompt is at position `prompt_length - 1`. The logits "
    "at the last position are a guess for a token that you do not have.",
    "`log_softmax(dim=-1)` gives the log-probabilities of all 96 tokens. To pick one at each "
    "position, `gather(2, index)` needs an index of the shape (texts, new tokens, 1).",
)
def score_tokens(answer: Answer) -> None:
    forbid(answer, "cross_entropy", "CrossEntropyLoss", "nll_loss", "NLLLoss")
    cases = ((3, 4, 1.0), (3, 1, 0.7), (3, 6, 0.01), (1, 9, 1.0))
    for number in seeds(len(cases)):
        texts, prompt_length, temperature = cases[number]
        model, tokens = SmallGPT(width=16, depth=1, heads=2), torch.randint(96, (texts, 10))
        scores = _score_in_one_pass(answer, model, tokens, prompt_length, temperature)
        require(
            not scores.isinf().any(),
            "A very unlikely token got -inf: its probability underflowed before you took the "
            "logarithm. `log_softmax` does both in one safe step.",
        )
        logits, new = model(tokens).detach(), tokens[:, prompt_length:]
        guesses = logits[:, prompt_length - 1 : -1]
        scaled = guesses / temperature
        mistakes = {
            "The logits at a position are the guess for the next token, not for its own.": _picked(
                (logits[:, prompt_length:] / temperature).log_softmax(-1), new
            ),
            "The model has to read the whole prompt. Slice the logits, not its input.": _picked(
                (model(tokens[:, prompt_length - 1 : -1]).detach() / temperature).log_softmax(-1),
                new,
            ),
            "Those are probabilities. Return their logarithms.": _picked(scaled.softmax(-1), new),
            "Those are logits, with no softmax.": _picked(scaled, new),
            "The sign is that of a loss.": -_picked(scaled.log_softmax(-1), new),
            "The temperature is missing.": _picked(guesses.log_softmax(-1), new),
            "Divide by the temperature before the softmax, not after it.": _picked(
                guesses.log_softmax(-1) / temperature, new
            ),
            "Divide by the temperature. Do not multiply.": _picked(
                (guesses * temperature).log_softmax(-1), new
            ),
        }
        problem = f"The log-probabilities are wrong at a temperature of {temperature}."
        otherwise = (
            "For the token at position i, take `log_softmax(dim=-1)` of the logits at position "
            "i - 1, and pick that token's value."
        )
        right = _picked(scaled.log_softmax(-1), new)
        expect(scores.detach(), right, problem, mistakes, otherwise, rtol=1e-4, atol=1e-3)
        require(
            scores.requires_grad,
            "The trainer needs the gradient of these numbers, so leave out `no_grad` and `detach`.",
        )

    tokens = torch.randint(96, (3, 10))
    for dtype in reversed(SIXTEEN_BITS):
        table = _Table.from_pretrained(4 * torch.randn(96, 96)).to(dtype)
        scores = _score_in_one_pass(answer, table, tokens, 2, 0.7)
        require(table.weight.dtype == dtype, "Convert the logits to fp32, not the model.")
        require(scores.dtype == torch.float32, f"The result should be fp32, but is {scores.dtype}.")
        expect(
            scores,
            _picked((table(tokens[:, 1:-1]).double() / 0.7).log_softmax(-1), tokens[:, 2:]),
            "With 16-bit logits, your scoring adds rounding errors of its own. Convert them to "
            "fp32 first, before the temperature and the softmax.",
            atol=1e-4,
        )


def _score_in_one_pass(
    answer: Answer, model: nn.Module, tokens: torch.Tensor, prompt_length: int, temperature: float
) -> torch.Tensor:
    calls: list[bool] = []  # for each call of the model, whether autocast was on
    device = device_type()
    with model.register_forward_pre_hook(
        lambda *_: calls.append(torch.is_autocast_enabled(device))
    ):
        scores = answer(model, tokens.clone(), prompt_length, temperature)
    shape = tokens[:, prompt_length:].shape
    scores = _shaped(scores, shape, "Give one number for each token after the prompt.")
    require(
        len(calls) <= 1, f"You called the model {len(calls)} times. One pass scores all tokens."
    )
    require(not any(calls), "Leave autocast to the caller, who may want to score in fp32.")
    return scores


def _batch(
    lengths: tuple[int, ...], spread: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The trainer's and the sampler's log-probabilities, and the mask of texts of these lengths."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    sampler = -3 - 2 * torch.rand(mask.shape)
    trainer = sampler + spread * torch.randn(mask.shape).clamp(-3, 3)
    return trainer.where(mask, -0.5), sampler.where(mask, -9.0), mask


def _call(answer: Answer, tensors: tuple[torch.Tensor, ...], *options: object) -> object:
    """Call the answer on copies of `tensors`, which it has to leave as they are."""
    copies = [tensor.clone() for tensor in tensors]
    result = answer(*copies, *options)
    require(
        all(map(torch.equal, copies, tensors)),
        "You changed an argument in place, and the training loop still needs it. Write `a = a - b` "
        "and not `a -= b`. Even after `detach()`, a tensor shares its memory with the original.",
    )
    return result


@CHECKS.add(
    Exercise("policy_gap", "A meter for the mismatch", points=2, minutes=8),
    "Subtract the two tensors, and multiply by the mask so that the padding's mismatch is zero.",
    "For the tokens, take `abs()` first, and divide the sum by `mask.sum()`. For the texts, take "
    "`sum(dim=1)` first and `abs()` after it.",
)
def policy_gap(answer: Answer) -> None:
    names = ("mean for a token", "largest for a token", "mean for a text")
    recipes = (
        "Subtract the log-probabilities, keep the mismatches where `mask` is True, and average "
        "their sizes.",
        "Take the sizes of the real tokens' mismatches first, and then the largest of them.",
        "Each row is a text: add up its real tokens' mismatches, and average the sums' sizes.",
    )
    for _ in seeds(2):
        trainer, sampler, mask = _batch((12, 3, 7, 1, 10), 0.1)
        # Swapped too, so that the largest mismatch is a negative one in one of the two.
        for first, second in ((trainer, sampler), (sampler.where(mask, -0.5), trainer - 8 * ~mask)):
            result = as_tuple(_call(answer, (first, second, mask)), *names)
            padded = first - second
            mismatch = padded * mask
            sizes, sums = mismatch.abs(), mismatch.sum(1)
            padding = "The padding must not count."
            cancelling = (
                "Mismatches of opposite sign have cancelled. Take their sizes before the mean."
            )
            rights = (sizes[mask].mean(), sizes.max(), sums.abs().mean())
            mistakes = (
                {
                    padding: padded.abs().mean(),
                    "Divide by the number of real tokens.": sizes.mean(),
                    cancelling: mismatch[mask].mean(),
                    "Take the size of each mismatch, not of their mean.": mismatch[mask]
                    .mean()
                    .abs(),
                    "Each token counts the same, however long its text is.": (
                        sizes.sum(1) / mask.sum(1)
                    ).mean(),
                },
                {
                    padding: padded.abs().max(),
                    "A negative mismatch can be the largest.": mismatch.max(),
                },
                {
                    padding: padded.sum(1).abs().mean(),
                    "Add up a text's mismatches first, and take the size after.": sizes.sum(
                        1
                    ).mean(),
                    cancelling: sums.mean(),
                    "A text's mismatch is a sum, not a mean.": (sums / mask.sum(1)).abs().mean(),
                },
            )
            for name, value, right, known, otherwise in zip(
                names, result, rights, mistakes, recipes, strict=True
            ):
                number = as_number(value, f"The {name}")
                problem = f"The {name} is {right:.4f}, and you returned {number:.4f}."
                expect(number, right, problem, known, otherwise, rtol=1e-4)


@CHECKS.add(
    Exercise("importance_weights", "Truncated importance weights", points=3, minutes=10),
    "Stay with logarithms as long as you can: subtract, and call `exp()` only on the difference.",
    "For a whole text, set the padding's differences to zero and add up each row, with "
    "`keepdim=True`. The cap comes after that.",
    "End with `clamp(max=cap)` and a multiplication by the mask, which also spreads a text's "
    "weight over its tokens. `detach()` stops the gradient.",
)
def importance_weights(answer: Answer) -> None:
    def weigh(batch: tuple[torch.Tensor, ...], cap: float, per_text: bool) -> torch.Tensor:
        trainer, sampler, mask = (tensor.clone() for tensor in batch)
        # As in training, the gradient comes from further back.
        result = _call(answer, (trainer.requires_grad_(), sampler, mask), cap, per_text)
        weights = _shaped(result, mask.shape, "Every token gets a weight, with `per_text` too.")
        require(
            not weights.requires_grad,
            "A gradient flows through your weights, so training would try to change them. Detach "
            "them.",
        )
        require(
            weights.isfinite().all(),
            "Some weights are inf or NaN. A long text's probability underflows to 0, so add up the "
            "differences of the logarithms, and call `exp()` only then.",
        )
        require(not weights[~batch[2]].any(), "The padding should have the weight 0.")
        return weights

    for number in seeds(3):
        cap = (2.0, 1.25, 3.0)[number]
        trainer, sampler, mask = batch = _batch((12, 3, 7, 1, 10, 5, 12, 4), 0.7)
        sampler[0, 0] = (
            trainer[0, 0] - 4
        )  # so large a mismatch that even its logarithm is above the cap
        mismatch = (trainer - sampler) * mask
        ratios = mismatch.exp()
        mistakes = {
            "The ratio is upside down: the trainer goes on top.": (1 / ratios).clamp(max=cap),
            f"Nothing may be above the cap of {cap}.": ratios,
            "Use the `cap` that you are given.": ratios.clamp(max=2),
            "Cap the ratio, not its logarithm.": mismatch.clamp(max=cap).exp(),
            "Small weights stay as they are: cap only from above.": ratios.clamp(1 / cap, cap),
            "A weight above the cap becomes the cap, not 0.": ratios * (ratios <= cap),
            "Divide the probabilities, not their logarithms.": (trainer / sampler).clamp(max=cap),
            "That is the ratio's logarithm.": mismatch.clamp(max=cap),
        }
        expect(
            weigh(batch, cap, False),
            ratios.clamp(max=cap) * mask,
            "The weights for each token are wrong.",
            {explanation: value * mask for explanation, value in mistakes.items()},
            "Each is exp(the trainer's log-probability - the sampler's), but at most `cap`.",
            rtol=1e-4,
        )

        sums = mismatch.sum(1, keepdim=True)
        uncapped = {
            "With `per_text`, all tokens of a text share one weight.": ratios,
            "The padding is no part of a text's ratio.": (trainer - sampler).sum(1, True).exp(),
            "The padding's zeros got into a text's product.": (ratios * mask).prod(1, True),
            "Add the logarithms up. Do not average them.": (sums / mask.sum(1, True)).exp(),
            "Cap only the text's ratio, not its tokens'.": ratios.clamp(max=cap).prod(1, True),
        }
        mistakes = {explanation: value.clamp(max=cap) for explanation, value in uncapped.items()}
        mistakes["The cap applies to a text's ratio too."] = sums.exp()
        expect(
            weigh(batch, cap, True),
            sums.exp().clamp(max=cap) * mask,
            "The weights for whole texts are wrong.",
            {explanation: value * mask for explanation, value in mistakes.items()},
            "A text's ratio is the product of the ratios of its real tokens.",
            rtol=1e-4,
        )

    trainer, sampler, mask = batch = _batch((2000, 1500, 900), 0.01)
    expect(
        weigh(batch, 2.0, True),
        ((trainer - sampler) * mask).sum(1, keepdim=True).exp().clamp(max=2) * mask,
        "The weights are wrong for texts of thousands of tokens. Add up the differences of the "
        "logarithms in fp32, and call `exp()` only then.",
        rtol=5e-3,
    )


@CHECKS.add(
    Exercise("corrected_loss", "A corrected loss", points=2, minutes=8),
    "Start from the loss in `reinforce`. `advantages[:, None]` gives each token an advantage.",
    "Multiply each term by its importance weight, which is 0 for padding and carries no gradient. "
    "Then divide the sum by `mask.sum()`.",
)
def corrected_loss(answer: Answer) -> None:
    for number in seeds(3):
        cap = (2.0, 1.25, 3.0)[number]
        trainer, sampler, mask = _batch((12, 3, 7, 1, 10, 5), 0.7)
        rewards = 3 * torch.rand(len(mask))
        scored = trainer.clone().requires_grad_()
        loss = as_tensor(_call(answer, (scored, sampler, mask, rewards), cap))
        require(loss.numel() == 1, f"The loss should be one number, but is {describe(loss)}.")
        require(
            loss.requires_grad,
            "The loss has no gradient. It has to reach the trainer's log-probabilities.",
        )
        # Only the gradient trains the model, so any loss that has the right one is right.
        (gradient,) = torch.autograd.grad(loss, scored)
        require(not gradient[~mask].any(), "The padding gets a gradient. It must not count.")

        mismatch = (trainer - sampler) * mask
        ratios = mismatch.exp()
        weights, count = ratios.clamp(max=cap), mask.sum()
        plain = -(rewards - rewards.mean())[:, None] * mask / count
        right = weights * plain
        text_weights = mismatch.sum(1, keepdim=True).exp().clamp(max=cap)
        mistakes = {
            "The sign is wrong: this makes the better texts less likely.": -right,
            "The importance weights are missing.": plain,
            f"The weights are not capped at {cap}.": ratios * plain,
            "Use the `cap` that you are given.": ratios.clamp(max=2) * plain,
            "The ratio is upside down.": (1 / ratios).clamp(max=cap) * plain,
            "Use each token's own weight, not its text's.": text_weights * plain,
            "Subtract the mean reward.": -weights * rewards[:, None] * mask / count,
            "A gradient flows through the weights.": right * (1 + trainer * (ratios <= cap)),
            "A capped token should still learn. Multiply by the trainer's log-probability.": (
                right * (ratios <= cap)
            ),
            "Each token counts the same, however long its text is.": (
                right * count / mask.sum(1, keepdim=True) / len(mask)
            ),
        }
        wrong_size = (
            "It has the right direction and the wrong size. Divide the sum by the number of real "
            "tokens, and by nothing else."
        )
        if gradient.any():
            mistakes[wrong_size] = right * gradient.norm() / right.norm()
        otherwise = "Each real token adds -weight * advantage * the trainer's log-probability."
        problem = "The gradient of your loss is wrong."
        expect(gradient, right, problem, mistakes, otherwise, rtol=1e-4, atol=1e-7)
