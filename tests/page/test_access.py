"""Narrow screens, the keyboard, dark mode, and text that looks like markup."""

import shlex

MARKUP = "</script><!--<img/src=x/onerror=alert(1)>"


def test_markup_in_names_stays_text(folder, visit):
    name = MARKUP.replace("=", "/")
    folder.run(f"objcopy --strip-debug --redefine-sym {shlex.quote(f'serve={name}')} shop marked")
    folder.run(f"inject-run -q -o markup -F '*script*' ./marked {shlex.quote(MARKUP)}")
    tab = visit(folder.page("markup") + "#measure=count&stack=1&from=x&space=<b>&process=99&focus=9999.x")
    assert MARKUP in tab.page.inner_text("h1") and name in tab.flames() and name in tab.page.inner_text("#calls")
    assert tab.page.locator("img").count() == 0


def test_a_phone_has_readable_tables_and_nothing_sticks_out(folder, visit):
    page = visit(folder.page("trace") + "#stack=1", width=390).page
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for cell in page.locator("td.wide:visible").all():
        assert cell.bounding_box()["width"] >= 200


def test_the_keyboard_selects_sorts_and_zooms(folder, visit):
    tab = visit(folder.page("trace"))
    page = tab.page
    reached = []
    for _ in range(60):
        page.keyboard.press("Tab")
        reached.append(
            page.evaluate("document.activeElement.id || document.activeElement.parentElement.closest('[id]')?.id")
        )
    assert {"finding-list", "process", "legend", "from", "to", "search", "flames", "lines"} <= set(reached)
    page.focus("#from")
    page.keyboard.press("ArrowRight")
    assert "--from" in tab.command()
    page.focus("#flames [tabindex='0']")
    for key in ["ArrowDown", "Enter"]:
        page.keyboard.press(key)
    assert tab.flames()[0] == "work"
    page.keyboard.press("Escape")
    assert tab.flames()[0] == "all"
    page.focus("#lines th:last-child button")
    for order in ["descending", "ascending"]:
        page.keyboard.press("Enter")
        assert page.get_attribute("#lines th:last-child", "aria-sort") == order


def test_the_selection_stands_out_in_both_themes(folder, visit):
    # The brightness of two pixels of a screenshot: one at the selection's edge, and one outside it.
    brightness = """async ([bytes, points]) => {
        const image = await createImageBitmap(new Blob([new Uint8Array(bytes)]));
        const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
        canvas.drawImage(image, 0, 0);
        return points.map((x) => canvas.getImageData(x, 3, 1, 1).data.slice(0, 3).reduce((sum, one) => sum + one) / 3);
    }"""
    for theme in ["light", "dark"]:
        page = visit(folder.page("trace") + "#from=20&to=40", color_scheme=theme).page
        left = round(page.locator(".u-select").bounding_box()["x"] - page.locator(".u-over").bounding_box()["x"])
        outside, edge, inside = page.evaluate(
            brightness, [list(page.locator(".u-over").screenshot()), [left - 9, left + 1, left + 9]]
        )
        assert abs(edge - outside) > 80 and abs(inside - outside) > 15, theme
