"""Load a Hugging Face text model, and give it a task that suits its kind, from plain text."""

from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

from ampcourse.integrations.text_steps import (
    CONTINUATION,
    MASKED_TOKENS,
    NEXT_TOKEN,
    class_for,
    load_config,
    source_of,
    task_of,
)

Batch = dict[str, torch.Tensor]
_TEXTS_IN_A_BATCH = 2
_MASK_EVERY = 7  # About the 15% that BERT was trained with


class TextTask:
    """A language model gets its own loss, and any other model's head gets arbitrary labels."""

    def __init__(self, name: str, inference: bool, *, in_fp32: bool) -> None:
        """Loads the model. Without `in_fp32` it keeps the checkpoint's type, as in a script."""
        source = source_of(name)
        try:
            kind = class_for(load_config(source))
            dtype = torch.float32 if in_fp32 or inference else "auto"
            self.model: Any = kind.from_pretrained(source, dtype=dtype)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot load the model {name} with its tokenizer. {error}") from None
        self.model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._inference = inference
        self._task = task_of(kind)

    def describe(self, batches: list[Batch]) -> str:
        task = f"a loss on {self._task or 'arbitrary labels'}"
        tokens = sum(batch["input_ids"].numel() for batch in batches)
        name = type(self.model).__name__
        return f"{name} on {tokens} tokens, with {'no loss' if self._inference else task}"

    def batches(self, text: str, count: int, length: int) -> list[Batch]:
        """Windows from all over the text. A short text gives fewer, or a shorter one."""
        positions = getattr(self.model.config, "max_position_embeddings", length)
        if length > (most := min(positions, self._tokenizer.model_max_length)):
            raise ValueError(f"The model takes at most {most} tokens, not {length}.")
        encoded = self._tokenizer(
            text, truncation=True, max_length=length, return_overflowing_tokens=True
        )["input_ids"]
        windows = [window for window in encoded if len(window) == len(encoded[0])]
        if not windows or len(windows[0]) < 8:
            raise ValueError("The text has fewer than 8 tokens. Give at least a sentence.")
        wanted = count * _TEXTS_IN_A_BATCH
        chosen = torch.tensor(windows[:: max(1, len(windows) // wanted)][:wanted])
        if chosen.max() >= (rows := len(self.model.get_input_embeddings().weight)):
            raise ValueError(
                f"The tokenizer gives the id {int(chosen.max())}, but the model has only {rows} "
                "embeddings. They do not belong together, or resize_token_embeddings is missing."
            )
        return [self._batch(ids.to(self.model.device)) for ids in chosen.split(_TEXTS_IN_A_BATCH)]

    def _batch(self, ids: torch.Tensor) -> Batch:
        if self._task == CONTINUATION:
            start, rest = ids.chunk(2, dim=1)
            return {"input_ids": torch.cat([start, ids[:, -1:]], 1), "labels": rest.contiguous()}
        if self._task == MASKED_TOKENS:
            hidden = torch.arange(ids.shape[1], device=ids.device) % _MASK_EVERY == 3
            inputs = ids.masked_fill(hidden, self._tokenizer.mask_token_id)
            return {"input_ids": inputs, "labels": ids.masked_fill(~hidden, -100)}
        if self._task == NEXT_TOKEN:
            return {"input_ids": ids, "labels": ids}
        if self.model.config.is_encoder_decoder and self.model.base_model is self.model:
            return {"input_ids": ids, "decoder_input_ids": ids}
        return {"input_ids": ids}

    def loss_of(self, model: Any, batch: Batch) -> torch.Tensor:
        with torch.set_grad_enabled(not self._inference):
            output = model(**batch)
        if self._task:
            return output.logits if self._inference else output.loss
        if self._inference:
            return output[0]
        scores = (
            output[0].reshape(-1, output[0].shape[-1])
            if output[0].shape[-1] > 1
            else output[0].reshape(1, -1)
        )
        labels = torch.arange(len(scores), device=scores.device) % scores.shape[1]
        return cross_entropy(scores, labels)
