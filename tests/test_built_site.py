"""The whole site, built once, as a reader meets it in its files and in a browser."""

import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile

import pytest
from bs4 import BeautifulSoup

from ampcourse.course.catalog import LESSONS
from ampcourse.course.judge import find_check
from tests.course.test_browser import browser, wait_for  # noqa: F401
from website import colab, reference

pytest.importorskip("myst_nb")
pytestmark = pytest.mark.slow

REPOSITORY = "someone/their-course"
PHONE, LAPTOP = (360, 640), (1280, 720)


@pytest.fixture(scope="module")
def site(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("site")
    environment = os.environ | {colab.SETTING: f"git@github.com:{REPOSITORY}.git"}
    command = [sys.executable, "-m", "website", folder]
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)
    return folder


@pytest.fixture(scope="module")
def address(site):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def reader(browser):  # noqa: F811
    """The browser, on a laptop's screen."""
    resize(browser, *LAPTOP)
    return browser


def resize(reader, width, height):
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    reader.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)


def parsed(path):
    return BeautifulSoup(path.read_bytes(), "html.parser")


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.id)
def test_a_lesson_is_laid_out_for_reading(site, lesson):
    page = parsed(site / f"notebooks/{lesson.id}.html")
    article = page.article
    assert not page.select('script[src^="http"], link[href^="http"], article details[open]')
    assert not re.search(r"Shift\+Enter|check cell", article.text)
    assert len(article.select(".recap")) == 1

    descriptions = [picture["alt"] for picture in article.select(".cell_output img")]
    assert len(descriptions) >= 2
    assert all(" " in text and ".png" not in text for text in descriptions)

    for exercise, box in zip(lesson.exercises, article.select(".exercise"), strict=True):
        hints = [" ".join(hint.text.split()) for hint in box.select(".hint .sd-summary-content")]
        written = [
            " ".join(hint.replace("`", "").split()) for hint in find_check(exercise.id).hints
        ]
        assert hints == written
        solution = box.select_one("details.solution").text
        assert exercise.id in solution and "YOUR CODE HERE" not in solution

    predictions = article.select(".prediction")
    assert len(predictions) == lesson.notebook.read_text(encoding="utf-8").count("**Predict")
    for question in predictions:
        assert question.find_next(class_="cell_output").find_parent("details", class_="result")
    shown = [
        pre.text for pre in article.select(".cell_input pre") if not pre.find_parent("details")
    ]
    assert not any(re.match(r"import |plots\.", text) for text in shown)

    notebook = article.find("a", href=re.compile(rf"_downloads/.*{lesson.file_name}"))
    assert (site / "notebooks" / notebook["href"]).read_bytes() == lesson.notebook.read_bytes()
    assert article.find("a", href=colab.link(REPOSITORY, lesson.file_name))
    assert (site / "colab" / lesson.file_name).is_file()


def test_the_downloaded_course_starts_and_has_its_data(site, tmp_path):
    link = parsed(site / "index.html").find("a", href=re.compile(r"\.zip$"))
    with ZipFile(site / link["href"]) as archive:
        archive.extractall(tmp_path)
    run = partial(subprocess.run, cwd=tmp_path / "ampcourse", check=True, capture_output=True)
    run([sys.executable, "-m", "ampcourse", "start", "--no-lab"])
    copies = sorted(path.name for path in (tmp_path / "ampcourse" / "my-course").glob("*.ipynb"))
    assert copies == [lesson.file_name for lesson in LESSONS]
    where = "from ampcourse._install import bundled; print(*bundled('data').glob('*.npz'))"
    assert str(tmp_path) in run([sys.executable, "-c", where], text=True).stdout


def test_the_reference_is_whole(site):
    pages = [parsed(path).article for path in site.glob("reference/*.html")]
    entries = {entry["id"]: entry for page in pages for entry in page.select("dt.sig[id]")}
    methods = ["backward", "step", "clip_grad_norm", "zero_grad", "state_dict"]
    wanted = [*reference.documented_names(), *reference.CALLBACKS, "ampcourse.Guard.__call__"]
    wanted += [f"ampcourse.TorchAMPOptimizer.{name}" for name in methods]
    assert [name for name in wanted if name not in entries] == []
    assert "ampcourse.KahanUpdates.after_backward" not in entries  # Only the package calls it.
    assert entries["ampcourse.audit"].select_one('.sig-return a[href$=".Audit"]')
    assert (
        entries["ampcourse.watch"]
        .find_next_sibling("dd")
        .select_one('a[href$="#ampcourse.diagnose"]')
    )
    assert "every: int = 1" in entries[reference.CALLBACKS[1]].text
    # These signs are left over where Sphinx could not read a signature or a docstring.
    assert [name for name, entry in entries.items() if re.search("~|<factory>", entry.text)] == []
    assert [code.text for page in pages for code in page("code") if "`" in code.text] == []


def test_no_page_scrolls_sideways(reader, site, address):
    """Nor does any part of a page, with every fold open. Only code may, and only on a phone."""
    script = Path(__file__).with_name("too_wide.js").read_text(encoding="utf-8")
    names = [path.relative_to(site).as_posix() for path in site.rglob("*.html")]
    pages = [f"{address}/{name}" for name in names if not name.startswith(("_", "search"))]
    assert len(pages) > len(LESSONS)
    for screen, may_scroll in ((LAPTOP, "nothing"), (PHONE, "pre")):
        resize(reader, *screen)
        reader.get(f"{address}/start.html")
        found = {page: reader.execute_async_script(script, page, may_scroll) for page in pages}
        assert {page: parts for page, parts in found.items() if parts} == {}, screen


def test_a_visitor_on_a_phone_can_play_start_and_enlarge_a_picture(reader, address):
    resize(reader, *PHONE)
    reader.get(address)
    start = reader.find_element("link text", "Start with lesson 0")
    assert 0 < start.rect["y"] < PHONE[1] - start.rect["height"]

    explorer = reader.find_element("css selector", "ampcourse-bits").shadow_root
    explorer.find_element("css selector", "input").send_keys("e6")
    assert "stored as inf" in explorer.find_element("css selector", "[aria-live]").text

    reader.get(start.get_attribute("href"))
    assert LESSONS[0].title in reader.title
    picture = reader.find_element("css selector", "section > .cell img")
    assert picture.rect["width"] < PHONE[0]
    reader.execute_script("arguments[0].parentElement.nextElementSibling.click()", picture)
    assert picture.rect["width"] == picture.get_property("naturalWidth")
    assert reader.find_elements("css selector", ".cell_input button.copybtn")


TYPE = """
const [field, query] = arguments;
document.querySelector(".search-summary")?.remove();
field.value = query;
field.dispatchEvent(new KeyboardEvent("keyup", {bubbles: true}));
"""


def search(reader, query):
    """Type into the search of any page, and give the addresses of the results, best first."""
    field = reader.find_element("css selector", "dialog[open] input[name=q]")
    reader.execute_script(TYPE, field, query)
    status = "return document.querySelector('dialog[open] .search-summary')?.textContent"
    wait_for("the search", lambda: reader.execute_script(status))
    links = "[...document.querySelectorAll('ul.search > li > a')]"
    return reader.execute_script(
        f"return {links}.map((link) => link.pathname.slice(1) + link.hash)"
    )


# What somebody pastes, and the beginning of the anchor that has to come first
SEARCHES = {
    "expected scalar type Half but found Float": "expected-scalar-type",
    "RuntimeError: expected scalar type Float but found BFloat16": "expected-scalar-type",
    "mat1 and mat2 must have the same dtype": "mat1-and-mat2",
    "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and Half": "mat1-and-mat2",
    "ValueError: Attempting to unscale FP16 gradients.": "attempting-to-unscale",
    "value cannot be converted to type at::Half without overflow": "value-cannot-be-converted",
    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and "
    "cpu!": "expected-all-tensors",
    "nan loss": "loss-is-nan",
    "loss is nan": "loss-is-nan",
}


def test_the_search_leads_to_the_right_place_and_gives_no_answer_away(reader, site, address):
    reader.get(address)
    reader.execute_script("DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = false")  # To save time
    reader.find_element("css selector", ".bd-sidebar-primary .search-button__button").click()
    results = {query: search(reader, query) for query in SEARCHES}
    for query, anchor in SEARCHES.items():
        assert results[query][0].startswith(f"docs/errors.html#{anchor}"), query
    assert any(link.startswith("docs/doctor.html") for link in results["loss is nan"][:3])
    assert search(reader, "estimate_memory")[0].endswith("#ampcourse.estimate_memory")

    clinic = "notebooks/12_clinic.html"
    assert clinic in search(reader, "patient scanned pages")
    assert clinic not in search(reader, "blank page")
    html = (site / clinic).read_text(encoding="utf-8")
    for_excerpts = reader.execute_script("return Search.htmlToText(arguments[0])", html)
    assert "scanned pages" in for_excerpts
    assert "blank page" in html and "blank page" not in for_excerpts
    for text in parsed(site / clinic).article.find_all(string=re.compile("blank page")):
        assert text.find_parent("details")
