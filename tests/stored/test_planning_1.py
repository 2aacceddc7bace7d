"""A program that reads version 1 of an audit's or a budget's JSON finds each of its fields."""

import json
from pathlib import Path

import pytest
import torch

import ampcourse

FOLDER = Path(__file__).parent / "planning_1"


def fields(content, path=()):
    if not isinstance(content, dict):
        return {(path, type(content))}
    return {field for key, part in content.items() for field in fields(part, (*path, key))}


@pytest.mark.parametrize("name", ["audit", "budgets"])
def test_todays_json_has_every_field_with_its_type(name):
    model, x = torch.nn.Linear(8, 4), torch.randn(16, 8)
    if name == "audit":
        result = ampcourse.audit(model, lambda m: m(x).square().mean(), "fp16")
    else:
        result = ampcourse.estimate_memory(model, lambda m: m(x).square().mean(), recipes="fp32")
    stored = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    today = json.loads(json.dumps(result.to_dict()))
    assert fields(stored) <= fields(today) and today["format"] == stored["format"]
