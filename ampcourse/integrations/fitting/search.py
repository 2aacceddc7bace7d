"""Measure each way to fine-tune a model on fake tensors, and find its largest batch."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import peft
import torch
import transformers

from ampcourse.emulation.gpus import GPUS, Gpu
from ampcourse.integrations import text_steps
from ampcourse.integrations.fitting import advice
from ampcourse.integrations.fitting.depth import SHALLOW, deepened, depth_of, with_depth
from ampcourse.integrations.fitting.result import Fit, Row
from ampcourse.integrations.fitting.ways import Way, savings_from, ways_from
from ampcourse.planning.budgets import Budget
from ampcourse.planning.fake_step import Measured, Training, measure
from ampcourse.planning.packed import FusedState
from ampcourse.planning.recipes import RECIPES

LARGEST_BATCH = 1024


class Search:
    def __init__(self, model: Any, card: Gpu) -> None:
        is_config = isinstance(model, transformers.PretrainedConfig)
        self._name = model.name_or_path if is_config else str(model)
        self._source = self._name if is_config else text_steps.source_of(self._name)
        try:
            self._config = model if is_config else text_steps.load_config(self._source)
            self._kind = text_steps.class_for(self._config)
            self._count = self._count_weights(self._config)
        except Exception as error:  # transformers has no one class of error for a bad setting.
            reason = f"{type(error).__name__}: {error}"
            raise ValueError(f"Cannot build a model from {self._name}. {reason}") from None
        self._card, self._task = card, text_steps.task_of(self._kind)
        self._depth, self._measure = depth_of(self._config), cache(self._measure_afresh)
        self._has_equal_layers = False
        if self._depth > 2 * SHALLOW[1]:
            one, two = (self._count_weights(with_depth(self._config, each)) for each in SHALLOW)
            self._has_equal_layers = (
                self._count == two + (self._depth - SHALLOW[1]) * (two - one) > two
            )

    def _count_weights(self, config: Any) -> int:
        return text_steps.empty_model(config, self._kind, torch.float32).num_parameters()

    def fit(self, plain: Way, wanted_batch: int) -> Fit:
        plain = replace(plain, bits=plain.bits or self._bits_of_the_checkpoint())
        self._require_possible(plain)
        rows = {way: self._row(way) for way in ways_from(plain)}
        chosen = next((way for way, row in rows.items() if row.largest_batch), None)
        lines = way_out = ""
        if chosen:
            largest = rows[chosen].largest_batch
            lines = advice.trainer_lines(
                chosen, self._kind, self._task, self._source, largest, wanted_batch
            )
        else:
            way_out = self._way_out(plain, min(row.budget.needed or 0 for row in rows.values()))
        return Fit(
            advice.heading(self._name or self._kind.__name__, self._count, plain, self._card),
            self._card.total_memory,
            {way.name: row for way, row in rows.items()},
            chosen.name if chosen else None,
            lines,
            way_out,
            advice.warnings_for(chosen or plain, self._config, self._card),
        )

    def _bits_of_the_checkpoint(self) -> int | None:
        if not (settings := getattr(self._config, "quantization_config", None)):
            return None
        settings = settings if isinstance(settings, dict) else settings.to_dict()
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return 4 if settings.get("load_in_4bit") else 8
        raise ValueError(
            f"{self._name} is quantised with {settings.get('quant_method')}, whose memory is not "
            "known. Name the model from which it was made."
        )

    def _require_possible(self, way: Way) -> None:
        if way.bits and not way.lora:
            raise ValueError(
                f"Weights in {way.bits} bits cannot be trained. Add --lora 16, or another rank. "
                "In Python, that is lora=16."
            )
        if way.has_chunked_loss and self._task != text_steps.NEXT_TOKEN:
            raise ValueError("A loss in chunks is for models that predict the next token.")
        most = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if most and way.length > most:
            raise ValueError(f"The model takes at most {most} tokens, not {way.length}.")

    def _row(self, way: Way) -> Row:
        """Each operation's bytes grow in a straight line with the batch, so two sizes tell all."""
        if not self._budget(way, 2).fits:
            one = self._budget(way, 1)
            return Row(int(bool(one.fits)), one)
        size = 2
        while (line := self._line_through(way, size)) is None:  # Then the step depends on its size.
            if size >= LARGEST_BATCH or not self._budget(way, 2 * size).fits:
                return Row(size, self._budget(way, size))
            size *= 2
        totals, slopes = line
        start, following = self._budget(way, size), self._budget(way, size + 1)
        for batch in range(LARGEST_BATCH, size, -1):
            more = batch - size
            activations = start.activations + more * (following.activations - start.activations)
            peak = int((totals + more * slopes).max())
            if (budget := replace(start, activations=activations, peak=peak).on(self._card)).fits:
                return Row(batch, budget)
        return Row(size, start)

    def _line_through(self, way: Way, size: int) -> tuple[Any, Any] | None:
        first, second = (np.array(self._measure(way, each).totals) for each in (size, size + 1))
        return (first, second - first) if len(first) == len(second) else None

    def _budget(self, way: Way, batch: int) -> Budget:
        return self._measure(way, batch).budget.on(self._card)

    def _measure_afresh(self, way: Way, batch: int) -> Measured:
        if not self._has_equal_layers:
            return self._measure_model(self._config, way, batch)
        first, second = (
            self._measure_model(with_depth(self._config, n), way, batch) for n in SHALLOW
        )
        return deepened(first, second, self._depth)

    def _measure_model(self, config: Any, way: Way, batch: int) -> Measured:
        # Trainer's own AdamW is fused.
        recipe, optimizer = way.recipe, partial(FusedState, bits=8 if way.has_8bit_adam else None)
        if recipe == "bf16-kahan":  # Two moments in fp32 and a compensation, updated in small parts
            recipe, optimizer = "bf16-true", partial(FusedState, moments=5)
        training = Training(RECIPES[recipe], optimizer, self._card, way.bits, accumulates=True)
        loss_of = text_steps.trainers_loss(
            self._task, batch, way.length, in_chunks=way.has_chunked_loss
        )
        return measure(self._model(config, way), loss_of, training)

    def _model(self, config: Any, way: Way) -> Any:
        model = text_steps.empty_model(config, self._kind, way.loaded_as)
        if way.has_checkpointing and model.supports_gradient_checkpointing:
            getattr(model, f"{advice.checkpointing_argument()}_enable")()
        if not way.lora:
            return model
        with torch.device("meta"):
            return peft.get_peft_model(
                model, peft.LoraConfig(**advice.lora_settings(way, self._kind, self._task))
            )

    def _way_out(self, plain: Way, least_needed: int) -> str:
        enough = {
            name: gpu.total_memory for name, gpu in GPUS.items() if gpu.total_memory >= least_needed
        }
        cards = [name for name, size in enough.items() if size < 1.1 * min(enough.values())]
        savings = savings_from(plain, can_chunk=self._task == text_steps.NEXT_TOKEN)
        fitting = (options for options, way in savings if self._budget(way, 1).fits)
        return advice.way_out(least_needed, cards, next(fitting, ""))
