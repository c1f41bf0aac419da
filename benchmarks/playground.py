"""How soon the playground answers, in Chromium from a local server. It takes a built site, or builds one."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from threading import Thread
from time import perf_counter

from common import machine, show
from playwright.sync_api import sync_playwright

VISITS, EDITS = 5, 20
# From the key to the frame after the table has changed.
TIME_AN_EDIT = """text => new Promise((done) => {
  const start = performance.now();
  new MutationObserver((_, observer) => {
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
  }).observe(document.getElementById("table"), { childList: true });
  document.execCommand("insertText", false, text);
})"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def first_table(browser, address):
    with browser.new_context() as context:
        page, start = context.new_page(), perf_counter()
        page.goto(address)
        page.wait_for_selector("table")
        return 1000 * (perf_counter() - start)


def edits(browser, address, net, row, written):
    """Each edit gives one layer a width that it has not had."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(address)
        page.select_option("#menu", label=net)
        page.wait_for_function(
            "net => document.getElementById('net').value === net", arg=net
        )
        for step in range(EDITS):
            page.locator("tr[data-span]", has_text=row).first.click()
            yield page.evaluate(TIME_AN_EDIT, written.format(65 + step))


def measure(site):
    handler = partial(Quiet, directory=site)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        return {
            "The first table, with an empty cache": [
                first_table(browser, address) for _ in range(VISITS)
            ],
            "An edit of ResNet-50": [
                *edits(browser, address, "resnet50", "Conv", "Conv({}, 7, s=2, p=3)")
            ],
            "An edit of DenseNet-201": [
                *edits(browser, address, "densenet201", "Conv", "Conv({}, 7, s=2, p=3)")
            ],
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if not sys.argv[1:]:
            subprocess.run(
                [
                    sys.executable,
                    Path(__file__).parents[1] / "playground/build.py",
                    folder,
                ],
                check=True,
            )
        found = measure(sys.argv[1] if sys.argv[1:] else folder)
    rows = [
        [name, f"{median(times):,.0f}", f"{max(times):,.0f}"]
        for name, times in found.items()
    ]
    show(f"The playground ({machine()})", [["What", "Median, ms", "Worst, ms"], *rows])
