"""The findings, the timeline, the flame graph and the tables."""

from pathlib import Path

SOURCE = Path(__file__).with_name("shop.cpp").read_text().splitlines()


def line_of(text):
    return next(number for number, line in enumerate(SOURCE, 1) if text in line)


def test_each_finding_leads_to_its_stack_and_source_line(folder, visit):
    page = visit(folder.page("trace")).page
    assert page.locator("#findings").bounding_box()["y"] < page.locator("#timeline").bounding_box()["y"]
    for kind, source in [("grows", "malloc(entry_bytes)"), ("holds", "malloc(entry_bytes)"), ("lost", "malloc(7008)")]:
        page.locator(".finding", has=page.locator(f".kind.{kind}"), has_text=source).first.locator("button").click()
        innermost = page.inner_text("#stack li")
        assert source in innermost and f"shop.cpp:{line_of(source)}" in innermost
    assert f"history (shop.cpp:{line_of('*history[')}) of process" in page.inner_text("#findings")


def test_a_crash_has_its_stack(folder, visit):
    folder.run("! inject-run -q -o crash --set BACKTRACE=yes ./shop crash")
    page = visit(folder.page("crash")).page
    assert "killed by SIGSEGV" in page.inner_text(".finding")
    page.click(".finding button")
    assert "*(volatile int *)nullptr = 0" in page.inner_text("#stack li")


def test_a_leak_is_a_wedge_that_can_be_clicked_and_calls_have_lanes(folder, visit):
    tab = visit(folder.page("trace"))
    tab.page.mouse.click(*tab.point(0.8, 0.9))
    assert "remember" in tab.page.inner_text("#stack li")
    assert "(worker)" in tab.page.inner_text("#lanes")
    tab.page.locator("#lanes .frame[title^=serve]").nth(20).click()
    assert "--to" in tab.command()


def test_time_labels_differ_when_zoomed_in(folder, visit):
    tab = visit(folder.page("trace") + "#from=60&to=61")
    tab.page.evaluate("""() => {
        const draw = CanvasRenderingContext2D.prototype.fillText;
        window.drawn = [];
        CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) { drawn.push(text); draw.call(this, text, ...rest); };
    }""")
    tab.page.click("#zoom")
    labels = [text for text in tab.page.evaluate("drawn") if text.endswith("s")]
    assert len(labels) == len(set(labels)) > 3


def test_a_merged_function_shows_each_of_its_lines(folder, visit):
    tab = visit(folder.page("trace") + "#measure=allocated")
    tab.box("serve").hover()
    detail = tab.page.inner_text("#detail")
    assert "585.9 KiB at " in detail and f"shop.cpp:{line_of('(3000)')}" in detail
    assert "195.3 KiB at " in detail and f"shop.cpp:{line_of('(1000)')}" in detail


def test_flame_graphs_go_both_ways_by_each_measure_and_by_time(folder, visit):
    tab = visit(folder.page("trace"))
    assert tab.flames()[:2] == ["all", "work"]
    tab.page.select_option("#direction", "bottom-up")
    assert tab.flames()[1].endswith("remember")
    for measure in ["leaked", "peak", "allocated", "count"]:
        tab.page.select_option("#measure", measure)
        assert sum(int(row["itself"]) for row in tab.table("functions")) == tab.totals("heap")[measure]
    tab.page.select_option("#space", "calls")
    assert tab.flames()[1] == "usleep"
    own = {row["name"]: row["self_ns"] for row in folder.summary(tab.command())["functions"]}
    tab.page.select_option("#measure", "allocated")
    assert {row["function"]: int(row["itself"]) for row in tab.table("functions")} == own


def test_a_long_name_is_cut_to_its_useful_part_and_can_be_copied_whole(folder, visit):
    tab = visit(folder.page("trace"))
    whole = folder.summary("inject-report trace")["growing"][0]["stack"][0]["function"]
    assert len(whole) > 300 and "shop::Ledger::remember" in tab.flames()
    tab.box("remember").click()
    assert tab.copied("#detail button") == whole
    names = {
        "<alloc::vec::Vec<T,A> as core::clone::Clone>::clone": "Vec::clone",
        "app::serve::{{closure}}": "serve::{{closure}}",
        "std::vector<int> ns::Table<int>::rows<long>(int (*)(int)) const": "Table::rows",
        "ns::Matrix::operator<<(int)": "Matrix::operator<<",
        "load.<locals>.<listcomp> (job.py:4)": "load.<locals>.<listcomp> (job.py:4)",
    }
    script = "async (names) => { const words = await import('#page/words.js'); return names.map((name) => words.shortened(name)); }"
    assert tab.page.evaluate(script, list(names)) == list(names.values())


def test_python_has_its_own_frames_or_the_native_ones(folder, visit):
    folder.run('inject-run -q -o python --python-objects /usr/bin/python3 "$0/programs/python/holds.py"')
    tab = visit(folder.page("python") + "#space=python&measure=peak")
    assert "Entry.__init__ (holds.py:8)" in tab.flames() and "bytes(2000" in tab.page.inner_text("#lines")
    assert tab.totals("python")["peak"] == folder.summary(tab.command())["python"]["peak_bytes"]
    tab.page.select_option("#frames", "native")
    assert not any("holds.py" in name for name in tab.flames()) and any("PyEval" in name for name in tab.flames())


def test_a_difference_has_both_traces(folder, visit):
    folder.run("inject-run -q -o larger ./shop more")
    tab = visit(folder.page("larger --diff trace"))
    first = tab.table("functions")[0]
    assert [first[key] for key in ["with its callees", "in the old trace", "change"]] == [
        "4000000",
        "2000000",
        "2000000",
    ]
    assert "+1.9 MiB, from 1.9 MiB to 3.8 MiB" in tab.box("remember").get_attribute("title")


def test_tables_sort_filter_and_sum_the_rows_that_they_leave_out(folder, visit):
    folder.run("inject-run -q -o many sh -c 'for n in $(seq 40); do ls >/dev/null; done'")
    tab = visit(folder.page("many"))
    rows = tab.table("processes")
    assert len(rows) == 42 and tab.page.locator("#processes tbody tr").count() == 25
    footer = tab.page.inner_text("#processes tfoot")
    assert "and 17 more rows" in footer and f"{sum(int(row['allocations']) for row in rows[25:]):,}" in footer
    for is_descending in [True, False]:
        tab.page.click("#processes th >> text=pid")
        pids = [int(row["pid"]) for row in tab.table("processes")]
        assert pids == sorted(pids, reverse=is_descending)
    tab.page.fill("#processes input", " SEQ ")
    assert [row["command"].split()[0] for row in tab.table("processes")] == ["sh", "seq"]


def test_a_search_sees_every_stack_or_says_what_it_does_not(folder, visit):
    folder.run('cc -O2 -g "$0/workloads/stacks.c" -o stacks; inject-run -q -o stacks14 ./stacks 14')
    tab = visit(folder.page("stacks14") + "#measure=count&search=%20RIGHT")
    assert f"{2**14 - 1:,} (100.0%) is in the functions that match" in tab.page.inner_text("#flame-note")
    folder.run("inject-run -q -o stacks21 ./stacks 21")
    tab = visit(folder.page("stacks21") + "#measure=count")
    assert tab.totals("heap")["count"] == 2**21 + 1 and "has no room for" in tab.page.inner_text("#flame-note")


def test_what_was_not_recorded_is_not_a_zero(folder, visit):
    folder.run("inject-run -q -o mappings --events map ./shop")
    tab = visit(folder.page("mappings"))
    assert "not recorded" in tab.page.inner_text("#total-heap") and tab.totals("heap") == {}
    assert tab.totals("mapped")["leaked"] == 5 << 16
