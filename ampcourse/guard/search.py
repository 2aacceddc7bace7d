"""Search for the smallest set of modules whose promotion to fp32 cures a forward pass.

Tracing proposes modules, and running the pass decides. On several ranks, each trial's outcome is
agreed before it is used, so all ranks make the same trials and call the function equally often.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampcourse.precision.naming import named_modules, parent_name
from ampcourse.precision.plan_files import Plan
from ampcourse.precision.plans import apply_plan, precision_plan


class PromotionSearch:
    """Searches for few and small modules whose promotion cures a failure.

    `is_cured()` tries the model as it is. `trace()` also names a failure's module.
    """

    def __init__(
        self,
        model: nn.Module,
        is_cured: Callable[[], bool],
        trace: Callable[[], tuple[bool, str | None]],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._dtype = dtype
        self._model, self._is_cured, self._trace = model, is_cured, trace
        self._names = list(named_modules(model))
        self._base = precision_plan(model)

    def apply(self, promoted: list[str]) -> None:
        """Promote these, and whatever in them has been set to 16 bits."""
        narrow = [name for name, dtype in self._base.items() if dtype != torch.float32]
        overruled = [name for name in narrow if any(_is_within(name, p) for p in promoted)]
        plan: Plan = self._base | dict.fromkeys([*overruled, *promoted], self._dtype)
        apply_plan(self._model, plan)

    def find(self, origin: str | None) -> list[str]:
        """Return the modules to promote, given that promoting the whole model is a cure."""
        promoted: list[str] = []
        cured = False
        while not cured and "" not in promoted:
            # A promoted layer's large output overflows in the next one, which is the next origin.
            name = origin or ""
            while name and any(_is_within(name, other) for other in promoted):
                name = parent_name(name)
            promoted = [other for other in promoted if not _is_within(other, name)] + [name]
            self.apply(promoted)
            cured, origin = self._trace()

        promoted = self._needed([], promoted)
        for name in list(promoted):
            others = [other for other in promoted if other != name]
            promoted = others + self._smallest_part(others, name)
        return sorted(promoted, key=self._names.index)

    def _cures(self, promoted: list[str]) -> bool:
        self.apply(promoted)
        return self._is_cured()

    def _smallest_part(self, others: list[str], name: str) -> list[str]:
        """Narrow `name`, which cures it together with `others`, down to children that will do."""
        children = [child for child in self._names if child and parent_name(child) == name]
        if not children or not self._cures(others + children):
            return [name]
        parts = self._needed(others, children)
        for child in list(parts):
            rest = [part for part in parts if part != child]
            parts = rest + self._smallest_part(others + rest, child)
        return parts

    def _needed(self, others: list[str], candidates: list[str]) -> list[str]:
        """Return the candidates that the cure needs.

        All candidates cure it, and `others` alone do not. Drop the spare ones, by halves.
        """
        if len(candidates) <= 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        # The later half first: promoting a late layer leaves less of the model with wide values.
        for half in (second, first):
            if self._cures(others + half):
                return self._needed(others, half)
        first = self._needed(others + second, first)
        return first + self._needed(others + first, second)


def _is_within(name: str, parent: str) -> bool:
    return not parent or name == parent or name.startswith(f"{parent}.")
