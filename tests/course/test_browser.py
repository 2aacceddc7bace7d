"""A learner's first minutes, in a real JupyterLab and a real browser.

It needs Chromium and its chromedriver on PATH, and is skipped without them. Set AMPCOURSE_BROWSER
to the name or path of a Chromium or Chrome to use that one, and to fail where it would be skipped.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import nbformat
import psutil
import pytest

from ampcourse.course.catalog import LESSONS

try:
    from selenium import webdriver
except ModuleNotFoundError:
    webdriver = None

PATIENCE = 300  # Seconds for any one step. Only a failing run waits that long.
ACTIVE_CELL = ".jp-Notebook .jp-Cell.jp-mod-active"

# No line is indented less than the one before, since the editor indents as one types.
ANSWER = """\
field, tail = int(bits[1 : 1 + exponent_bits], 2), bits[1 + exponent_bits :]
sign, fraction = (-1) ** int(bits[0]), int(tail, 2) / 2 ** len(tail)
if field == 2**exponent_bits - 1: return math.nan if fraction else sign * math.inf
power = max(field, 1) - (2 ** (exponent_bits - 1) - 1)
return sign * (bool(field) + fraction) * 2.0**power"""

JUPYTER_CONFIG = {
    "ServerApp": {"ip": "127.0.0.1", "port": 0},
    "LabApp": {
        "open_browser": False,
        # These would each ask the internet, and the first covers a part of the page.
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    },
}
BROWSER_FLAGS = (
    "--headless",
    "--window-size=1280,1600",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def wait_for(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {PATIENCE} s for {what}."
        time.sleep(0.1)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family_of(process):
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for("killed processes to end", lambda: not any(map(is_alive, processes)))


@pytest.fixture
def browser(tmp_path):
    chosen = os.environ.get("AMPCOURSE_BROWSER")
    give_up = pytest.fail if chosen else pytest.skip
    names = [chosen] if chosen else ["chromium", "chromium-browser"]
    chromium = next(filter(None, map(shutil.which, names)), None)
    chromedriver = shutil.which("chromedriver")
    if not chromium or not chromedriver:
        give_up(f"needs {names[0]} and chromedriver (on Debian: chromium and chromium-driver)")
    if not webdriver:
        give_up('needs selenium, from the extra "dev"')

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*BROWSER_FLAGS, f"--user-data-dir={tmp_path / 'profile'}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium refuses to start as root without it.
    # Given the driver's path, Selenium never runs the manager that downloads browsers.
    folders = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_CACHE_HOME"], str(tmp_path / "desktop"))
    service = webdriver.ChromeService(chromedriver, env=os.environ | folders)
    driver = webdriver.Chrome(options, service)
    yield driver
    processes = family_of(psutil.Process(service.process.pid))
    try:
        driver.quit()
    finally:
        kill(processes)


@contextmanager
def ampcourse_start(folder, settings):
    """Yield the command's process and the address to open. Jupyter's files go into `settings`."""
    variables = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
    )
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")
    }
    for name in variables:
        (settings / name).mkdir(parents=True)
        environment[name] = str(settings / name)
    config = settings / "JUPYTER_CONFIG_DIR" / "jupyter_server_config.json"
    config.write_text(json.dumps(JUPYTER_CONFIG))

    def address():
        assert command.poll() is None, "ampcourse start ended before JupyterLab was up."
        for path in (settings / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json"):
            with suppress(OSError, ValueError):  # It may be half written.
                return "{url}?token={token}".format_map(json.loads(path.read_bytes()))
        return None

    start = [sys.executable, "-m", "ampcourse", "start", folder]
    with subprocess.Popen(start, env=environment, stdin=subprocess.DEVNULL) as command:
        process = psutil.Process(command.pid)
        try:
            yield command, wait_for("JupyterLab's address", address)
        finally:
            kill(family_of(process))


class Lab:
    """JupyterLab's page, as someone at the keyboard uses it."""

    def __init__(self, browser):
        self.browser = browser

    def read(self, selector, attribute="textContent"):
        # One script, because the page may replace an element between finding and reading it.
        script = f"return document.querySelector(arguments[0])?.{attribute} ?? ''"
        return self.browser.execute_script(script, selector)

    def press(self, keys, *, shift=False):
        actions = webdriver.ActionChains(self.browser)
        if shift:
            actions.key_down(webdriver.Keys.SHIFT).send_keys(keys).key_up(webdriver.Keys.SHIFT)
        else:
            actions.send_keys(keys)
        actions.perform()

    def position(self):
        """The number of the active cell, once it is drawn and takes the keys."""
        drawn = self.read(f"{ACTIVE_CELL} .jp-InputArea")
        return drawn and self.read(f"{ACTIVE_CELL}:focus-within", "dataset.windowedListIndex")

    def move(self, key, *, shift=False):
        """Press a key that makes another cell the active one."""
        before = wait_for("an active cell", self.position)
        self.press(key, shift=shift)
        wait_for(f"the focus to leave cell {before}", lambda: self.position() not in (before, ""))

    def run_cell(self):
        self.move(webdriver.Keys.ENTER, shift=True)

    def source(self):
        return self.read(f"{ACTIVE_CELL}.jp-CodeCell .cm-content")

    def output(self):
        return self.read(f"{ACTIVE_CELL} .jp-OutputArea-output")

    def replace_last_line(self, text):
        keys = webdriver.Keys
        self.press(keys.ENTER)
        wait_for("the editor", lambda: self.read(f"{ACTIVE_CELL} .cm-focused"))
        self.press(keys.PAGE_DOWN + keys.END)
        self.press(keys.HOME, shift=True)
        self.press(text.replace("\n", keys.ENTER))


def test_a_typed_answer_passes_its_check(browser, tmp_path):
    lab, up = Lab(browser), webdriver.Keys.UP
    cells = [cell.source for cell in nbformat.read(LESSONS[0].notebook, as_version=4).cells]
    with ampcourse_start(tmp_path / "my course", tmp_path / "jupyter") as (command, address):
        browser.get(address)
        wait_for("lesson 1", lambda: LESSONS[0].title in lab.read(".jp-Notebook h1"))
        wait_for("the kernel", lambda: "| Idle" in lab.read("#jp-main-statusbar"))
        wait_for("the page", lambda: not lab.read("#jupyterlab-splash", "id"))
        browser.find_element("css selector", ".jp-Notebook h1").click()

        for _ in cells[: cells.index('check("decode_bits")') + 1]:
            lab.run_cell()
        lab.move(up)
        assert "Not attempted" in wait_for("the first verdict", lab.output)

        lab.move(up)
        assert lab.source().endswith("raise NotImplementedError")
        lab.replace_last_line(ANSWER)
        lab.run_cell()
        lab.run_cell()
        lab.move(up)
        wait_for("a new verdict", lambda: lab.output() and "Not attempted" not in lab.output())
        assert "Right: decode_bits earns" in lab.output()

        started = family_of(psutil.Process(command.pid))
        shutdown = address.replace("?", "api/shutdown?")
        build_opener(ProxyHandler({})).open(shutdown, data=b"", timeout=PATIENCE).close()
        assert command.wait(PATIENCE) == 0
        wait_for("the kernel to end", lambda: not any(map(is_alive, started)))
