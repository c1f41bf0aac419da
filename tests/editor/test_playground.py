"""The built playground, in Chromium."""

import json
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright
from support.paths import ROOT

import archdsl

PLAYGROUND = ROOT / "playground"
CHROMIUM = shutil.which("chromium")
NET = "net N(width = 4) = [3] → FC(width) → Linear(2)"

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(
        not (CHROMIUM and shutil.which("npm")), reason="needs Chromium and Node.js"
    ),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """It is served below the root, as on GitHub Pages."""
    root = tmp_path_factory.mktemp("host")
    subprocess.run([sys.executable, PLAYGROUND / "build.py", root / "site"], check=True)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)
    ) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/site/"
        server.shutdown()


@pytest.fixture
def page(address):
    """Fails the test if the page throws, or asks for anything but the site's own files."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        requests, errors = [], []
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
        browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(address) or "?" in url] == []


def link(address, spec):
    return f"{address}#{urlencode({'spec': spec})}"


def expect_total(page, params):
    expect(page.locator("#summary")).to_contain_text(f"{params:,} parameters")


def write(page, text):
    page.locator(".cm-content").focus()
    page.keyboard.press("Control+a")
    # On a busy machine the browser's selection can lag behind the editor's, which a key goes by.
    page.keyboard.press("Delete")
    page.keyboard.insert_text(text)


def selected(page):
    return page.evaluate("getSelection().toString()")


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path().read_text("utf-8")


def test_it_opens_on_alexnet_and_each_tab_gives_what_python_does(page, address):
    page.goto(address)
    expect(page.locator("#progress")).to_be_visible()
    expect_total(page, 62_378_344)
    expect(page.locator(".hint").first).to_contain_text("96×55×55")
    expect(page.locator(".keyword")).to_have_text("where")

    write(page, NET)
    page.get_by_label("width").fill("8")
    report = archdsl.check(text=NET, width=8)
    expect_total(page, report.params)
    page.locator("tr", has_text="fc1").click()
    assert selected(page) == "FC(width)"
    assert downloaded(page) == report.written("markdown")

    page.click("#picture-tab")
    page.locator("#picture:not(.stale) [data-span]").last.click()
    assert selected(page) == "Linear(2)"
    assert downloaded(page) == archdsl.draw(report)
    page.click("#program-tab")
    assert downloaded(page) == archdsl.emit(text=NET, width=8)
    page.click("#costs-tab")
    expect(page.locator("#costs")).to_contain_text("6·width + 2")
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert (
        page.evaluate("navigator.clipboard.readText()") == archdsl.costs(report).text()
    )


def test_writing_with_fixes_completion_the_menu_and_a_pasted_config(page, address):
    page.goto(address)
    page.select_option("#menu", label="2. When sizes do not fit")
    page.click(".fix")
    expect(page.locator(".cm-content")).to_contain_text("shortcut=Conv(128, 1, s=2)")
    expect(page.locator("#problems li")).to_have_count(0)

    write(page, "[3] -> ")
    page.keyboard.type("Leak")
    page.get_by_role("option", name="LeakyReLU").click()
    expect(page.locator(".cm-content")).to_contain_text("[3] -> LeakyReLU")

    page.select_option("#menu", label="resnet50")
    expect_total(page, 25_557_032)
    page.select_option("#net", "resnet18")
    expect_total(page, 11_689_512)

    page.evaluate(
        "text => navigator.clipboard.writeText(text)",
        json.dumps({"model_type": "gpt2"}),
    )
    page.locator(".cm-content").press("Control+v")
    expect_total(page, 124_439_808)


def test_neither_a_reload_nor_a_link_loses_the_draft(page, address):
    page.goto(address)
    write(page, NET)
    page.get_by_label("width").fill("8")
    page.reload()
    expect_total(page, 50)
    page.click("#share")
    shared = page.evaluate("navigator.clipboard.readText()")

    page.goto(link(address, "[2] → Linear(3)"))
    expect_total(page, 9)
    write(page, "[2] → Linear(4)")
    expect_total(page, 12)
    page.focus("#menu")
    drafts = page.locator("optgroup[label='Your drafts'] option")
    expect(drafts).to_have_count(2)
    page.select_option("#menu", drafts.last.get_attribute("value"))
    expect_total(page, 50)

    other = page.context.browser.new_page()
    other.goto(shared)
    expect_total(other, 50)


def test_two_tabs_on_one_draft_keep_both_edits(page, address):
    page.goto(address)
    write(page, "[2] → Linear(3)")
    other = page.context.new_page()
    other.goto(address)
    other.select_option(
        "#menu",
        other.locator("optgroup[label='Your drafts'] option").get_attribute("value"),
    )
    write(page, "[2] → Linear(4)")
    expect_total(page, 12)
    write(other, "[2] → Linear(5)")
    for tab, params in ((page, 12), (other, 15)):
        tab.reload()
        expect_total(tab, params)


def test_hostile_text_stays_text_and_a_huge_spec_leaves_the_page_working(page, address):
    markup = "</text></svg><img src=x id=planted>"
    page.goto(
        link(
            address,
            f'block B(s) = Tanh if s != ""\nnet N = [2] → B("{markup}") → Linear(2)',
        )
    )
    expect(page.locator("#table")).to_contain_text("<img")
    page.click("#picture-tab")
    expect(page.locator("#picture")).to_contain_text("<img")
    write(page, f'[2] → Linear("{markup}")')
    expect(page.locator("#problems")).to_contain_text("<img")
    assert page.locator("#planted").count() == 0

    for text in (
        "block L(n) = FC(8) → L(n + 1)\nnet N = [8] → L(0)",
        "[2] → " + "(" * 5000 + "Tanh" + ")" * 5000,
    ):
        write(page, text)
        expect(page.locator("#problems")).to_contain_text("the limit is 200")
        write(page, NET)
        expect_total(page, 26)


def test_a_question_that_takes_too_long_is_stopped(page, address):
    page.clock.install()
    page.goto(address)
    expect_total(page, 62_378_344)
    write(page, "[2] → [Linear(i + 1) for i in range(30_000)]")
    # The clock counts only from when the worker has taken the question up.
    for _ in range(100):
        page.clock.fast_forward(21_000)
        page.wait_for_timeout(50)
        if page.inner_text("#problems"):
            break
    expect(page.locator("#problems")).to_contain_text("so it was stopped")
    write(page, NET)
    expect_total(page, 26)


def test_on_a_phone_in_the_dark_from_the_keyboard(page, address):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(link(address, NET))
    expect_total(page, 26)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 25, 31)")

    page.locator(".cm-content").press("Tab")
    expect(page.get_by_label("input", exact=True)).to_be_focused()
    page.locator("tr", has_text="fc1").press("Enter")
    assert selected(page) == "FC(width)"
    page.locator("#table-tab").press("ArrowRight")
    expect(page.locator("#picture svg")).to_be_visible()


def test_the_build_leaves_a_folder_of_other_files_alone(python, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    python(PLAYGROUND / "build.py", tmp_path, status=2)
    assert (tmp_path / "index.html").read_text() == "mine"
