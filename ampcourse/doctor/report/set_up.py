"""How a training is set up, as far as the advice depends on it."""

from dataclasses import dataclass

import torch

from ampcourse.doctor.loop.stored import weights_of
from ampcourse.doctor.run import RunView
from ampcourse.tracing.measures import type_name
from ampcourse.tracing.tensors import is_narrow, is_narrow_type


@dataclass(frozen=True)
class Setup:
    weights: torch.dtype | None  # If any are stored in 16 bits
    scale: float  # 1 without loss scaling
    how_to_widen: str = ""  # Where the trained weights got their 16 bits, and what to write there
    cast_in_step: int | None = None  # If that happened in mid-run


def setup_of(run: RunView) -> Setup:
    narrow = [weight for weight in run.stored.parameters if is_narrow(weight)]
    stepped = {weight for each in run.stored.optimizers for weight in weights_of(each)}
    trained = [weight for weight in narrow if weight in stepped]
    dtype, scale = narrow[0].dtype if narrow else None, run.loss_scale.value
    if not trained:
        return Setup(dtype, scale)
    cast, name = run.casts.site_of(trained[0]), type_name(trained[0].dtype)
    if cast and cast.line and cast.step:
        advice = (
            f"`{cast.line.code()}` at {cast.line} made the weights {name} in step {cast.step}. "
            "If that is for validating or saving, cast a copy: `copy.deepcopy(model)`."
        )
        return Setup(dtype, scale, advice, cast.step)
    if cast and cast.line and not cast.line.inner:
        return Setup(dtype, scale, f"The weights become {name} at {cast.line}.")
    config = getattr(run.models.owner_of(trained[0]), "config", None)
    loaded_as = getattr(config, "dtype", None) if getattr(config, "name_or_path", "") else None
    # Under a few trained adapters, the frozen weights can stay as they are.
    is_whole = 2 * sum(w.numel() for w in trained) > sum(w.numel() for w in narrow)
    if isinstance(loaded_as, torch.dtype) and is_narrow_type(loaded_as) and is_whole:
        advice = (
            f"The model was loaded in {name}, and transformers keeps a checkpoint's type by "
            "default. Load it with `from_pretrained(..., dtype=torch.float32)`."
        )
        return Setup(dtype, scale, advice)
    return Setup(dtype, scale)
