"""Records programs with the commands in PATH, and opens their pages in Chromium."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

TESTS = Path(__file__).parents[1]


class Folder:
    def __init__(self, path):
        self.path = path

    def run(self, script):
        done = subprocess.run(
            ["bash", "-ec", script, TESTS], cwd=self.path, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def summary(self, command):
        return json.loads(self.run(f"{command} --format json --top 100"))

    def page(self, arguments):
        path = self.path / f"{abs(hash(arguments))}.html"
        if not path.exists():
            self.run(f"inject-report {arguments} --format html -o {shlex.quote(str(path))}")
        return path.as_uri()


class Tab:
    """A page, as a person reads it."""

    def __init__(self, page):
        self.page = page

    def totals(self, space):
        script = "all => Object.fromEntries(all.map((one) => [one.className, Number(one.value)]))"
        return self.page.eval_on_selector_all(f"#total-{space} data", script)

    def command(self):
        return self.page.inner_text("#command")

    def flames(self):
        return self.page.locator("#flames .frame:not(.above)").all_inner_texts()

    def box(self, text):
        return self.page.locator("#flames .frame", has_text=text).first

    def copied(self, button):
        self.page.click(button)
        return self.page.evaluate("navigator.clipboard.readText()")

    def table(self, name):
        """All its rows, from its Copy button."""
        headings, *rows = (line.split("\t") for line in self.copied(f"#{name} .bar button").splitlines())
        return [dict(zip(headings, row, strict=True)) for row in rows]

    def point(self, across, down):
        self.page.locator(".u-over").scroll_into_view_if_needed()
        box = self.page.locator(".u-over").bounding_box()
        return box["x"] + across * box["width"], box["y"] + down * box["height"]

    def drag(self, start, end):
        before = self.command()
        self.page.mouse.move(*self.point(start, 0.1))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(end, 0.1), steps=4)
        self.page.mouse.up()
        self.page.wait_for_function("before => document.getElementById('command').textContent !== before", arg=before)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("page"))
    folder.run('c++ -g -pthread -Wl,-z,now -I "$0/programs" "$0/page/shop.cpp" -o shop')
    folder.run("inject-run -q -o trace --leaks -F serve -F 'make_*' -F usleep ./shop")
    return folder


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path="/usr/bin/chromium")


@pytest.fixture
def visit(browser):
    """Opens a URL. The test fails if the page has an error, or asks for anything."""
    problems, contexts = [], []

    def visit(url, width=1400, **options):
        size = {"width": width, "height": 900}
        contexts.append(browser.new_context(viewport=size, permissions=["clipboard-read"], **options))
        page = contexts[-1].new_page()
        own = ("data:", url.split("#")[0])
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda message: problems.append(message.text))
        page.goto(url)
        page.wait_for_selector("main:not([aria-busy])")
        return Tab(page)

    yield visit
    for context in contexts:
        context.close()
    assert not problems
