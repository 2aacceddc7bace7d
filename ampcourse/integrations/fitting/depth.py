"""Measure a deep model by two shallow ones, since each of its layers adds the same."""

import copy
from dataclasses import astuple
from typing import Any

from ampcourse.planning.budgets import Budget
from ampcourse.planning.fake_step import Measured

SHALLOW = 2, 3


def depth_of(config: Any) -> int:
    return getattr(config.get_text_config(), "num_hidden_layers", 0)


def with_depth(config: Any, depth: int) -> Any:
    config = copy.deepcopy(config)
    config.get_text_config().num_hidden_layers = depth
    return config


def deepened(first: Measured, second: Measured, depth: int) -> Measured:
    """Returns an upper bound, which is exact where the peak is in the last layer or the loss.

    The most that a layer holds in each pass, it holds where the two passes meet.
    """
    more = depth - SHALLOW[1]

    def growth(offset: int) -> int:
        return more * (
            second.totals[second.forward_end + offset] - first.totals[first.forward_end + offset]
        )

    forward, backward = second.totals[: second.forward_end], second.totals[second.forward_end :]
    totals = [total + growth(-1) for total in forward] + [total + growth(0) for total in backward]
    parts = zip(astuple(first.budget)[:4], astuple(second.budget)[:4], strict=True)
    weights, gradients, state, activations = (two + more * (two - one) for one, two in parts)
    budget = Budget(weights, gradients, state, activations, max(totals))
    return Measured(budget, totals, second.forward_end)
