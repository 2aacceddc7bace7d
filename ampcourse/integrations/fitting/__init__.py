"""`fit`: which recipe and batch size a Hugging Face model can train with on a given card.

`ways` lists the recipes, `search` measures each, `advice` writes the lines for Trainer and the
warnings, and `result` shows them.
"""

from typing import Any

from ampcourse._install import require_extra
from ampcourse.emulation.gpus import find_gpu_or_size
from ampcourse.integrations.fitting.result import Fit
from ampcourse.integrations.fitting.ways import Way


def fit(
    model: Any,
    gpu: str | float,
    length: int,
    *,
    lora: int | None = None,
    bits: int | None = None,
    chunked_loss: bool = False,
    batch: int = 16,
) -> Fit:
    """Say which recipes fit a card, and with how large a batch. No weights are downloaded.

    Args:
        model: A Hugging Face text model's name, its folder, its config.json, or its config.
        gpu: A card's name, such as "t4", or its size in GB.
        length: The number of tokens in your longest text.
        lora: The rank of LoRA adapters on all linear layers. None trains all weights.
        bits: 4 or 8, to quantise the frozen weights under the adapters. With 4, that is QLoRA.
        chunked_loss: Whether the loss is computed in chunks, as Liger's kernel does.
        batch: The number of texts that you want in each update.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_layer=1)
        >>> print(ampcourse.fit(config, "t4", length=256))
    """
    for name, value in (
        ("length", length),
        ("batch", batch),
        ("lora", 1 if lora is None else lora),
    ):
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}. Use a whole number, 1 or more.")
    if bits not in (None, 4, 8):
        raise ValueError(f"bits is {bits!r}. Use 4, 8 or None.")
    card = find_gpu_or_size(gpu)
    require_extra("models", "fit", "transformers", "peft")
    from ampcourse.integrations.fitting.search import Search

    recipe = "bf16-mixed" if card.has_bf16 else "fp16-mixed"
    plain = Way(recipe, length, lora=lora, bits=bits, has_chunked_loss=chunked_loss)
    return Search(model, card).fit(plain, batch)
