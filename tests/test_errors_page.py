"""Each example in docs/errors.md gives the message in its heading, and its cure works."""

import re
import warnings
from pathlib import Path

import pytest
import torch

import ampcourse
from ampcourse.doctor.checks.refusals import REFUSALS

PAGE = (Path(__file__).parents[1] / "docs" / "errors.md").read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### ([^\n]+)\n(.*?)(?=^##)", PAGE, re.M | re.S))


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def outcome(heading, left_out):
    """The error and the warnings of an example, without the lines that begin with `left_out`."""
    (diff,) = blocks("diff", ENTRIES[heading])
    if "lightning" in diff:
        pytest.importorskip("lightning")
    set_up = "".join(blocks("py", PAGE.partition(f"### {heading}")[0]))
    code = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(left_out))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(set_up + code, {})
            error = ""
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        finally:
            torch.use_deterministic_algorithms(False)
    return error, "\n".join(str(warning.message) for warning in caught)


def has(heading, message):
    pattern = ".+".join(map(re.escape, heading.split("…")))
    return bool(re.search(pattern, message.replace("`", ""), re.IGNORECASE))


def card_for(heading):
    named = re.search(r"--gpu (\w+)", ENTRIES[heading])
    return named[1] if named else "h100"


@pytest.fixture(scope="module")
def card(request):
    """The examples share the stand-in, which takes longer to start than they take to run."""
    with ampcourse.emulate_gpu(cuda=True, gpu=request.param):
        yield


@pytest.mark.parametrize(
    ("card", "heading"), sorted((card_for(each), each) for each in ENTRIES), indirect=["card"]
)
def test_an_example_gives_its_message_and_its_cure_ends_it(card, heading):
    is_a_warning = "only a warning" in ENTRIES[heading]
    error, warned = outcome(heading, left_out="+")
    assert has(heading, warned if is_a_warning else error), error
    error, warned = outcome(heading, left_out="-")
    assert error == ""
    assert not (is_a_warning and has(heading, warned))


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal.pattern[:30])
def test_each_refusal_that_the_doctor_knows_has_a_heading(refusal):
    assert any(re.search(refusal.pattern, heading) for heading in ENTRIES)
