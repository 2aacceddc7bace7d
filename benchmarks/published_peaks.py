"""`estimate_memory` against peaks that others measured on real GPUs.

python benchmarks/published_peaks.py

Each model is rebuilt on the meta device from the settings in its source. The target is that
`needed` is at least the published peak, and at most a quarter and 1 GB above it.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import peft
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import ampcourse
from ampcourse.integrations.text_steps import chunked_loss

GIB, RANKS = 2**30, 8
FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)


class Block(nn.Module):
    """A block of GPT-2 in which attention, the norms and GELU are spelled out, as in its source."""

    def __init__(self, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gains = nn.Parameter(torch.ones(2, width))
        self.register_buffer("future", torch.ones(1024, 1024))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = spelled_norm(x, self.gains[0])
        query, key, value = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = (query @ key.mT).masked_fill_(self.future.bool(), -math.inf)
        shares = F.dropout((scores / 8).softmax(-1), 0.1)
        x = x + F.dropout(self.mix((shares @ value).transpose(1, 2).flatten(2)), 0.1)
        wide = self.up(spelled_norm(x, self.gains[1]))
        gelu = 0.5 * wide * (1 + torch.tanh(0.7979 * (wide + 0.044715 * wide**3)))
        return x + F.dropout(self.down(gelu), 0.1)


def spelled_norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return gain * ((x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt())


def gpt2() -> nn.Module:
    blocks = (Block() for _ in range(12))
    head = nn.Linear(768, 50257, bias=False)
    return nn.Sequential(nn.Embedding(50257, 768), *blocks, nn.LayerNorm(768), head)


def llama(width: int, hidden: int, layers: int, *, is_tied: bool) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=is_tied,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


llama_3b = partial(llama, 3072, 8192, 28, is_tied=True)


def llama_3b_with_lora() -> nn.Module:
    model = llama_3b()
    model.gradient_checkpointing_enable()
    layers = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=layers))


class Gathered(nn.Module):
    """Stores this rank's rows of a weight in fp32, and gives all rows in bf16 at each use."""

    def right_inverse(self, weight: torch.Tensor) -> torch.Tensor:
        return weight[: len(weight) // RANKS].clone()

    def forward(self, shard: torch.Tensor) -> torch.Tensor:
        return torch.cat([shard.bfloat16()] * RANKS)


def keeping_attention_and_half_of_the_products() -> Any:
    """Return the contexts for selective checkpointing, with the choice that torchtitan makes."""
    products = {False: count(), True: count()}

    def is_kept(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        if operator is torch.ops.aten.mm.default:
            return next(products[context.is_recompute]) % 2 == 0
        return "attention" in operator.name()

    return create_selective_checkpoint_contexts(is_kept)


def one_rank_of_llama_8b() -> nn.Module:
    """Rebuild a rank of torchtitan's FSDP training. Its source measured 0.3% more in fp8."""
    model = llama(4096, 14336, 32, is_tied=False)
    # FSDP does not free these after their forward pass, since the backward pass begins soon.
    kept = nn.ModuleList([model.model.embed_tokens, model.model.layers[-1]])
    size = sum(weight.numel() for weight in kept.parameters()) * torch.bfloat16.itemsize
    model.register_buffer("still_gathered", torch.empty(size, dtype=torch.uint8))
    for layer in [layer for layer in model.modules() if hasattr(layer, "weight")]:
        register_parametrization(layer, "weight", Gathered(), unsafe=True)
    model.gradient_checkpointing_enable(
        {"use_reentrant": False, "context_fn": keeping_attention_and_half_of_the_products}
    )
    return model


def classes(*shape: int, dtype: torch.dtype = torch.float32) -> Callable[[Any], torch.Tensor]:
    def loss_of(model: nn.Module) -> torch.Tensor:
        scores = model(torch.zeros(shape, dtype=dtype)).flatten(0, -2)
        return F.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long))

    return loss_of


def text(batch: int, length: int, *, in_chunks: bool = False) -> Callable[[Any], torch.Tensor]:
    ids = torch.zeros(batch, length, dtype=torch.long)
    if in_chunks:
        return lambda model: chunked_loss(model, {"input_ids": ids})
    return lambda model: model(ids, labels=ids).loss


def output_layer(model: nn.ModuleList) -> torch.Tensor:
    hidden = torch.empty(32768, 4096, dtype=torch.bfloat16, requires_grad=True)
    return F.cross_entropy(model[0](hidden), torch.zeros(32768, dtype=torch.long))


class Published(NamedTuple):
    source: str
    measured: float
    build: Callable[[], nn.Module]
    loss_of: Callable[[Any], torch.Tensor]
    recipe: str
    optimizer: Any = torch.optim.AdamW
    options: dict[str, Any] = {}  # noqa: RUF012


_BOOK = "rasbt/LLMs-from-scratch, ch05/10_llm-training-speed/README.md"
_TIPS = "rasbt/pytorch-memory-optim, logs.md"
_TUNE = "pytorch/torchtune, README.md"
_TOKENS, _IMAGES = classes(8, 1024, dtype=torch.long), classes(64, 3, 224, 224)
_VIT_L = partial(torchvision.models.vit_l_16, num_classes=10)
# These loops clear the gradients only after the forward pass, or never.
_KEEPS_GRADIENTS = {"accumulation": 2}
PEAKS = {
    "GPT-2 in fp32": Published(_BOOK, 26.2422 * GIB, gpt2, _TOKENS, "fp32", FUSED_ADAMW),
    "GPT-2 in bf16": Published(_BOOK, 13.7871 * GIB, gpt2, _TOKENS, "bf16-true", FUSED_ADAMW),
    "ViT-L in fp32": Published(_TIPS, 26.84e9, _VIT_L, _IMAGES, "fp32", options=_KEEPS_GRADIENTS),
    "ViT-L in bf16": Published(
        _TIPS, 13.82e9, _VIT_L, _IMAGES, "bf16-true", options=_KEEPS_GRADIENTS
    ),
    "ViT-H under bf16 autocast, compiled": Published(
        "pytorch/ao, torchao/optim/README.md",
        12.23e9,
        partial(timm.create_model, "vit_huge_patch14_224", num_classes=45),
        classes(8, 3, 224, 224),
        "bf16-mixed",
        FUSED_ADAMW,
    ),
    "Llama 3B, 4 x 768 tokens": Published(
        "huggingface/peft, method_comparison/MetaMathQA/results",
        38_868_615_168,
        llama_3b,
        text(4, 768),
        "bf16-true",
    ),
    "Llama 3B, 2 x 4,096 tokens": Published(_TUNE, 60 * GIB, llama_3b, text(2, 4096), "bf16-true"),
    "Llama 3B with QLoRA, compiled": Published(
        _TUNE,
        4.6 * GIB,
        llama_3b_with_lora,
        text(2, 4096, in_chunks=True),
        "bf16-true",
        FUSED_ADAMW,
        {"frozen_bits": 4},
    ),
    "An output layer, beside an idle one": Published(
        "linkedin/Liger-Kernel, benchmark/data/all_benchmark_data.csv",
        27582.5 * 2**20,
        lambda: nn.ModuleList(
            nn.Linear(4096, 128256, bias=False).requires_grad_(is_used) for is_used in (True, False)
        ),
        output_layer,
        "bf16-true",
        torch.optim.SGD,
        _KEEPS_GRADIENTS,
    ),
    "Llama 8B on one of eight ranks, fp8, compiled": Published(
        "pytorch/ao, docs/source/workflows/training.md",
        47.77 * GIB,
        one_rank_of_llama_8b,
        text(1, 8192),
        "fp32",
        FUSED_ADAMW,
    ),
}


def estimate(case: Published) -> Any:
    with torch.device("meta"):
        model = case.build()
    arguments = model, case.loss_of, case.optimizer, case.recipe
    return ampcourse.estimate_memory(*arguments, for_gpu="a100-80gb", **case.options)[case.recipe]


def is_on_target(case: Published, needed: int) -> bool:
    return case.measured <= needed <= 1.25 * case.measured + 1e9


def main() -> int:
    print("| Training | Published, GB | `peak` | `needed` | Source |\n|" + " --- |" * 5)
    misses = 0
    for name, case in PEAKS.items():
        budget = estimate(case)
        misses += not is_on_target(case, budget.needed)
        figures = " | ".join(f"{n / 1e9:.1f}" for n in (case.measured, budget.peak, budget.needed))
        print(f"| {name} | {figures} | {case.source} |", flush=True)
    print(f"\n{misses} of the {len(PEAKS)} miss the target.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
