"""Build a Hugging Face text model from its config alone, with a loss as Trainer computes it."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.models.auto import modeling_auto

from ampcourse.planning.packed import layers_kept_in_fp32

NEXT_TOKEN, MASKED_TOKENS, CONTINUATION = "the next token", "masked tokens", "continuing a text"
_TASKS = {
    CONTINUATION: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    MASKED_TOKENS: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    NEXT_TOKEN: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
_MOST_CHUNKS = 16


def source_of(name: str) -> str:
    """Returns what `from_pretrained` is to be given for a model's name or path."""
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    is_a_path = source.startswith((".", "/")) or source.endswith(".json")
    if is_a_path and not Path(source).exists():
        raise ValueError(f"There is no folder or file {name}.")
    if Path(source, "adapter_config.json").exists():
        raise ValueError(
            f"{name} is an adapter. Name its model, or merge it into that and save it."
        )
    return source


def load_config(source: str) -> Any:
    """Returns a model's config. No code from its repository is run."""
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def class_for(config: Any) -> Any:
    """Returns the class of the checkpoint. A config that names none is taken for a decoder's."""
    names = [*(config.architectures or ()), _TASKS[NEXT_TOKEN].get(config.model_type, "")]
    known = next((name for name in names if hasattr(transformers, name)), None)
    kind: Any = getattr(transformers, known) if known else transformers.MODEL_MAPPING[type(config)]
    if kind.main_input_name != "input_ids":
        raise ValueError("It is no text model. The functions for Python take any model.")
    return kind


def task_of(kind: type) -> str:
    """Returns what a class of language models predicts, or "" for any other class."""
    return next((task for task, table in _TASKS.items() if kind.__name__ in table.values()), "")


def empty_model(config: Any, kind: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        config = copy.deepcopy(config)
        config.get_text_config().use_cache = False  # As under Trainer
        model = kind(config).to(dtype).train()
    for layer in layers_kept_in_fp32(model) if dtype == torch.float16 else ():
        layer.float()
    return model


def trainers_loss(task: str, batch: int, length: int, *, in_chunks: bool) -> Callable[[Any], Any]:
    """Returns a `loss_of` for `estimate_memory`. The last text is padded, so there is a mask."""
    ids = torch.zeros(batch, length, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][-1, -1] = batch == 1

    def loss_of(model: Any) -> torch.Tensor:
        if in_chunks:
            return chunked_loss(model, inputs)
        if not task:
            return model(**inputs)[0].float().mean()
        output = model(**inputs, labels=ids)
        output.logits.float()  # Accelerate widens all outputs, before Trainer drops them.
        return output.loss

    return loss_of


def chunked_loss(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """Makes the logits for a few tokens at a time, as Liger's kernel does."""
    hidden = model.get_decoder()(**inputs)[0].flatten(0, 1)
    head, labels = model.get_output_embeddings(), inputs["input_ids"].flatten()

    def loss_of(part: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(head(part).float(), targets, reduction="sum")

    count = min(math.ceil(len(head.weight) / hidden.shape[1]), _MOST_CHUNKS)
    parts = zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True)
    return torch.stack([checkpoint(loss_of, *part, use_reentrant=False) for part in parts]).sum()
