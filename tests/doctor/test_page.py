"""`doctor --html` and `doctor --compare`, as a user calls them."""

import json
import re
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from click.testing import CliRunner

import ampcourse
from ampcourse.cli import main
from ampcourse.doctor.compare import runs
from ampcourse.doctor.report import Finding, Report, page
from benchmarks.comparison import TRAIN, in_this_process
from tests.doctor.failures import HALF, train

MARKUP = "<img src=x onerror=alert(1)>&amp;"
SCRIPT = f"""
import torch
model = torch.nn.Sequential()
model.add_module({MARKUP!r}, torch.nn.Linear(4, 4).half())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for size in (1, 1, 6e4):
    model[0].weight.data.fill_(1)
    model(torch.full((2, 4), size).half()).sum().backward()  # </code><script>größer</script>
    optimizer.step()
raise ValueError({MARKUP!r})
"""


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        return [attributes["alt"] for tag, attributes in self.tags if tag == "img"]


def doctor(*words):
    return CliRunner().invoke(main, ["doctor", *map(str, words)])


@pytest.fixture
def script(tmp_path):
    (tmp_path / "a&lt;b.py").write_text(SCRIPT, encoding="utf-8")
    return tmp_path / "a&lt;b.py"


@pytest.fixture
def quick_runs(monkeypatch):
    monkeypatch.setattr(runs, "_in_fresh_process", in_this_process)


def test_the_page_is_whole_and_keeps_the_users_words_as_text(script, tmp_path):
    assert doctor("--html", tmp_path / "new" / "report.html", script).exit_code == 1
    found = Page(tmp_path / "new" / "report.html")
    for words in (f"overflow in {MARKUP}", "<script>größer</script>", "on a&lt;b.py"):
        assert words in found.text
    assert found.pictures() == ["The range of each layer", "The course of the loss"]
    assert not {"script", "link", "a"} & {tag for tag, _ in found.tags}
    assert all(given.get("src", "data:").startswith("data:") for _, given in found.tags)


def test_without_matplotlib_the_page_says_what_it_lacks(script, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "find_spec", lambda name: None)
    doctor("--html", tmp_path / "report.html", script)
    assert "need matplotlib" in Page(tmp_path / "report.html").text


def test_the_page_is_written_over_nothing_else(script, tmp_path):
    assert doctor("--html", script, script).exit_code == 2
    assert script.read_text(encoding="utf-8") == SCRIPT
    assert "both name" in doctor("--html", tmp_path / "x", "--json", tmp_path / "x", script).output


def test_the_comparison_finds_what_the_close_look_did_not(quick_runs, tmp_path):
    words = ["--steps", 28, TRAIN, "--seed", 1, "--optimizer", "handmade", "--moment", "bf16"]
    words += ["--spike", 100]
    files = ["--json", tmp_path / "report.json", "--html", tmp_path / "report.html"]
    result = doctor("--compare", "--every", 99, *files, *words)
    report = json.loads((tmp_path / "report.json").read_text())
    assert result.exit_code == 1 and "optimizer state square" in report["findings"][0]["evidence"]
    assert [len(curve) for curve in report["comparison"]["losses"].values()] == [28, 28]
    assert re.search(r"float32 +[\d.]+ [▁-█]{28}", result.output)
    assert "parts from float32" in Page(tmp_path / "report.html").text


def test_a_nan_is_not_reported_again_as_drift(quick_runs):
    result = doctor("--compare", "--steps", 5, TRAIN, "--weights", "fp16")
    assert "1 finding in" in result.output and "1. underflow" in result.output


@pytest.mark.parametrize(
    ("labels", "status", "words"),
    [("fixed", 0, "No findings in 5 steps.\n"), ("clock", 2, "not all of the run could be seen")],
)
def test_a_run_that_cannot_be_compared_is_not_called_healthy(labels, status, words, quick_runs):
    result = doctor("--compare", "--steps", 5, TRAIN, "--autocast", "bf16", "--labels", labels)
    assert result.exit_code == status and words in result.output


def report_with(name, loss=float("nan"), scale=1):
    model = torch.nn.Sequential(OrderedDict({name: torch.nn.Linear(4, 4)}))
    model, optimizer, step = train(
        model, lambda out: out.sum() * loss, autocast=HALF, scale=scale, inputs=torch.ones(2, 4)
    )
    return ampcourse.diagnose(step, model, optimizer, steps=2)


@pytest.mark.parametrize("name", ["cost_$_a^$", "layer_" * 40])
def test_any_name_leaves_room_for_the_picture(name):
    figure = report_with(name, loss=1).plot()
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().width > 0.5
    assert figure.axes[0].get_yticklabels()[0].get_text()[-20:] == name[-20:]


def test_the_picture_says_whether_gradients_have_the_loss_scale():
    titles = [report_with("a", 1, scale).plot().axes[1].get_title("left") for scale in (None, 256)]
    assert "no loss scale" in titles[0] and "times the loss scale of 256" in titles[1]


@pytest.mark.parametrize("log", [False, True])
def test_a_loss_that_is_never_finite_gets_no_invented_axis(log):
    (axes,) = ampcourse.plots.loss_curves({"run": [float("nan")] * 3}, log=log).axes
    assert list(axes.get_yticks()) == [] and axes.texts[0].get_text() == "No value is finite."


def test_an_expression_in_the_advice_is_shown_as_code():
    finding = Finding("overflow", "forward", "fc", "mm", 1, "", "", "Write `a.float() < b` here.")
    html = Report([finding], [], 1)._repr_html_()
    assert ">a.float() &lt; b</code> here." in html and "`" not in html
