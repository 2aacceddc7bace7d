"""google/flan-t5-small gives a NaN loss under fp16 autocast. Guard heals it, and it trains.

pip install transformers
python examples/heal_t5.py
"""

from contextlib import nullcontext
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import ampcourse

MODEL = "google/flan-t5-small"
PAIRS = {
    "Translate English to German: The house is wonderful.": "Das Haus ist wunderbar.",
    "Translate English to German: I would like a cup of tea.": "Ich hätte gern eine Tasse Tee.",
    "Answer the question: What colour is the sky on a clear day?": "The sky is blue.",
    "Summarize: The meeting was moved from Monday to Friday.": "It is now on Friday.",
}


def load(device: str) -> tuple[Any, Any]:
    """The model, and one batch for it."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    plain = AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(device).eval()
    batch = tokenizer(
        list(PAIRS), text_target=list(PAIRS.values()), padding=True, return_tensors="pt"
    ).to(device)
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return plain, batch


def heal_and_fine_tune(steps: int = 12) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain, batch = load(device)
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=3e-4)
    model, optimizer, _ = ampcourse.convert_to_torch_amp(
        plain, optimizer, amp_config={"init_scale": 256}
    )
    guard = ampcourse.Guard(model)

    def loss() -> torch.Tensor:
        return model(**batch).loss

    with ampcourse.emulate_gpu() if device == "cpu" else nullcontext():
        with torch.no_grad():
            result = {"fp32": plain(**batch).loss.item(), "fp16": loss().item()}
            result["guarded"] = guard(loss).item()
        result["plan"] = list(ampcourse.precision_plan(model))

        model.train()
        for _ in range(steps):
            optimizer.zero_grad()
            optimizer.backward(guard(loss))
            optimizer.step()
        model.eval()
        with torch.no_grad():
            result["fine-tuned"] = guard(loss).item()
    return result | {"plan after fine-tuning": list(ampcourse.precision_plan(model))}


if __name__ == "__main__":
    for name, value in heal_and_fine_tune().items():
        print(f"{name}: {value}")
