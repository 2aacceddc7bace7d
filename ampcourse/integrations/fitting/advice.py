"""What `fit` says beside its table: the lines for Trainer, the traps, and what else would fit."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from ampcourse.emulation.gpus import Gpu
from ampcourse.integrations import text_steps
from ampcourse.integrations.fitting.ways import Way
from ampcourse.numerics.formats import SIXTEEN_BITS

_PEFT_TASKS = {text_steps.NEXT_TOKEN: "CAUSAL_LM", text_steps.CONTINUATION: "SEQ_2_SEQ_LM"}
_PEFT_HEADS = {  # These have a new last layer, which PEFT then trains as well.
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def heading(name: str, count: int, way: Way, card: Gpu) -> str:
    trained = f"LoRA of rank {way.lora}" if way.lora else "all weights"
    trained += f" on {way.bits}-bit weights" if way.bits else ""
    trained += ", with the loss in chunks" if way.has_chunked_loss else ""
    size = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.3g} million"
    return (
        f"{name} has {size} weights. Training {trained}, on texts of {way.length:,} tokens. "
        f"On the {card.title}, a program can use about {card.total_memory / 1e9:.1f} GB."
    )


def checkpointing_argument() -> str:
    """transformers has renamed it."""
    is_new = hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable")
    return "activation_checkpointing" if is_new else "gradient_checkpointing"


def lora_settings(way: Way, kind: type, task: str) -> dict[str, Any]:
    heads = (name for ending, name in _PEFT_HEADS.items() if kind.__name__.endswith(ending))
    task_type = _PEFT_TASKS.get(task) or next(heads, None)
    settings = {"r": way.lora, "target_modules": "all-linear"}
    return settings | {"task_type": task_type} if task_type else settings


def trainer_lines(way: Way, kind: Any, task: str, source: str, largest: int, wanted: int) -> str:
    batch = max(size for size in range(1, largest + 1) if wanted % size == 0)
    folder = str(Path(source).parent) if source.endswith(".json") else source
    loading = [_literal(folder) if folder else "name", f"dtype={way.loaded_as}"]
    imports = ["import torch"]
    names, lines = [kind.__name__, "Trainer", "TrainingArguments"], []
    if way.bits:
        names.append("BitsAndBytesConfig")
        lines.append(_call("quantisation = BitsAndBytesConfig", _quantisation(way)))
        loading.append("quantization_config=quantisation")
    lines.append(_call(f"model = {kind.__name__}.from_pretrained", loading))
    if way.lora:
        imports.append("from peft import LoraConfig, get_peft_model")
        settings = [f"{k}={_literal(v)}" for k, v in lora_settings(way, kind, task).items()]
        lines += [_call("lora = LoraConfig", settings), "model = get_peft_model(model, lora)"]

    is_kahan = way.recipe == "bf16-kahan"
    arguments = {
        f"{way.recipe[:4]}=True": not is_kahan,
        f"per_device_train_batch_size={batch}": True,
        f"gradient_accumulation_steps={wanted // batch}": True,
        f"{checkpointing_argument()}=True": way.has_checkpointing
        and kind.supports_gradient_checkpointing,
        'optim="adamw_8bit"': way.has_8bit_adam,
        "use_liger_kernel=True": way.has_chunked_loss,
    }
    lines.append(
        _call("arguments = TrainingArguments", [a for a, is_on in arguments.items() if is_on])
    )
    training = ["model", "arguments", "train_dataset=dataset"]
    if is_kahan:
        imports.insert(0, "import ampcourse")
        # Trainer leaves an optimizer that it is given as it is, and torch's own decay is not 0.
        settings = ["lr=arguments.learning_rate", "weight_decay=arguments.weight_decay"]
        lines += [
            _call("adam = torch.optim.AdamW", ["model.parameters()", *settings, "fused=True"]),
            "optimizer = ampcourse.KahanUpdates(adam)",
        ]
        training.append("optimizers=(optimizer, None)")
    imports.append(f"from transformers import {', '.join(sorted(names))}")
    return "\n".join([*imports, "", *lines, _call("trainer = Trainer", training)])


def _quantisation(way: Way) -> list[str]:
    if way.bits == 8:
        return ["load_in_8bit=True"]
    return [
        "load_in_4bit=True",
        'bnb_4bit_quant_type="nf4"',
        "bnb_4bit_use_double_quant=True",
        f"bnb_4bit_compute_dtype={way.narrow_type}",
    ]


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # Python reads such a string or number too.


def _call(start: str, arguments: list[str]) -> str:
    if len(line := f"{start}({', '.join(arguments)})") <= 96:
        return line
    return "\n".join([f"{start}(", *(f"    {argument}," for argument in arguments), ")"])


def warnings_for(way: Way, config: Any, card: Gpu) -> list[str]:
    stored = getattr(config, "dtype", None)
    stored = getattr(torch, stored, None) if isinstance(stored, str) else stored
    texts = {
        f"The {card.title} has no bf16 hardware. bf16=True runs there, but slowly, and its "
        "attention keeps every score. So use fp16=True (lesson 7).": not card.has_bf16,
        "This model may have been trained in bf16, and some such models overflow in fp16. "
        "`ampcourse audit` tells you in advance (lesson 13).": not card.has_bf16
        and stored != torch.float16,
        "The checkpoint is stored in 16 bits, and from_pretrained keeps that type unless it is "
        "given dtype=torch.float32. Trained directly, such weights need less memory, but lose most "
        "of their small updates (lesson 16).": way.loaded_as == torch.float32
        and stored in SIXTEEN_BITS,
        "Keep the KahanUpdates. Without it, bf16 weights lose most of their small updates "
        "(lesson 7).": way.recipe == "bf16-kahan",
        "Do not call prepare_model_for_kbit_training. It widens the embeddings and the output "
        "layer to fp32, which these figures leave out.": bool(way.bits),
    }
    return [text for text, applies in texts.items() if applies]


def way_out(least_needed: int, cards: list[str], options: str) -> str:
    sentences = [f"Nothing fits: one text needs at least {least_needed / 1e9:.1f} GB."]
    if cards:
        sentences.append(f"The smallest cards with that much are: {', '.join(cards)}.")
    if options:
        sentences.append(f"On this card, it fits with {options}.")
    if not (cards or options):
        sentences.append("No single card has that much, so shard it over several (lesson 17).")
    return " ".join(sentences)
