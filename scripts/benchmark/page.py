"""The HTML report of a million distinct stacks, in Chromium."""

import time

from measure import OUT, REPORT, inject, judge, run
from playwright.sync_api import sync_playwright

# The time from a change of the URL until the browser has drawn the next frame, in milliseconds.
SELECT = """async (hash) => {
    const start = performance.now();
    history.pushState(null, "", hash);
    dispatchEvent(new Event("hashchange"));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def page(rounds: int) -> None:
    print("\nthe page of stacks.c")
    run(inject("./stacks"))
    path = (OUT / "page.html").resolve()
    run([*REPORT, "--format", "html", "-o", str(path)], keep_output=True)
    judge("page, MB", [path.stat().st_size / 1e6], 20, ".1f")
    opening_s = []
    answers_ms: dict[str, list[float]] = {"top-down": [], "bottom-up": []}
    turning_ms: dict[str, list[float]] = {"top-down": [], "bottom-up": []}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
        for number in range(rounds):
            tab = browser.new_page(viewport={"width": 1400, "height": 900})
            start = time.perf_counter()
            tab.goto(path.as_uri())
            tab.wait_for_selector("main:not([aria-busy]) #flames .frame")
            opening_s.append(time.perf_counter() - start)
            if tab.get_attribute("#total-heap .count", "value") != str(2**20 + 1) or "no room" in tab.inner_text(
                "#stacks"
            ):
                raise SystemExit("the page lacks some of the stacks")
            for direction, own in answers_ms.items():
                view = f"measure=allocated&direction={direction}"
                turning_ms[direction].append(tab.evaluate(SELECT, f"#{view}"))
                own.append(tab.evaluate(SELECT, f"#from={1 + number % 8}&{view}"))
            tab.close()
    judge("page, seconds to open", opening_s, 3, ".2f")
    for direction, own in answers_ms.items():
        judge(f"page, ms to first show another view, {direction}", turning_ms[direction], None, ".0f")
        judge(f"page, ms to answer a selection, {direction}", own, 200, ".0f")
