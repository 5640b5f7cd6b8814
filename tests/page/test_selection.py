"""A selection's figures are those of the command that the page shows."""

import re
import subprocess

import pytest

KEYS = {"leaked": "leaked_bytes", "peak": "peak_bytes", "allocated": "bytes_allocated", "count": "allocations"}


def check(tab, folder):
    summary = folder.summary(tab.command())
    heap = tab.totals("heap")
    assert {key: heap[key] for key in heap.keys() & KEYS} == {
        key: summary["heap"][KEYS[key]] for key in heap.keys() & KEYS
    }
    assert tab.totals("mapped").get("leaked", 0) == summary["mapped"]["leaked_bytes"]
    assert sum(int(row["allocated"]) for row in tab.table("lines")) == heap["allocated"] > 0
    return summary


def held_at_end(folder, command):
    return folder.summary(re.sub(r" --from \S+", "", command))["heap"]["leaked_bytes"]


def test_dragging_selects_a_time_and_back_undoes_that(folder, visit):
    tab = visit(folder.page("trace"))
    whole = check(tab, folder)
    assert tab.totals("heap")["peak"] == whole["heap"]["peak_bytes"]
    tab.drag(0.02, 0.15)
    before, early = tab.command(), tab.totals("heap")
    check(tab, folder)
    tab.drag(0.15, 0.6)
    part = check(tab, folder)
    heap = tab.totals("heap")
    assert "--from" in tab.command() and "--to" in tab.command() and heap["count"] < whole["heap"]["allocations"]
    assert heap["held"] == held_at_end(folder, tab.command())
    assert heap["grew"] == heap["held"] - held_at_end(folder, before)
    calls = {row["function"]: [int(row["calls"]), int(row["own time"])] for row in tab.table("calls")}
    assert calls.keys() == {row["name"] for row in part["functions"]}
    for row in part["functions"]:
        # A call that is open at the end has one nanosecond more, up to the moment itself.
        assert calls[row["name"]] == [row["calls"], pytest.approx(row["self_ns"], abs=3)]
    assert visit(tab.page.url).totals("heap") == heap
    tab.page.go_back()
    tab.page.wait_for_function("before => document.getElementById('command').textContent === before", arg=before)
    assert tab.totals("heap") == early


def test_a_process_or_a_thread_narrows_everything(folder, visit):
    tab = visit(folder.page("trace"))
    tab.page.select_option("#process", "1")
    child = check(tab, folder)
    assert "--pid" in tab.command() and tab.totals("heap")["peak"] == child["heap"]["peak_bytes"] < 100_000
    tab.page.select_option("#process", "0")
    tab.page.click("#threads >> text=(worker)")
    check(tab, folder)
    assert "--thread" in tab.command() and tab.totals("heap")["leaked"] == 2_000_000
    assert "main" not in tab.flames() and "work" in tab.flames()
    tab.drag(0.3, 0.7)
    check(tab, folder)


def test_totals_are_selected_from_in_the_same_way(folder, visit):
    folder.run("inject-run -q -o totals --aggregate ./shop")
    tab = visit(folder.page("totals"))
    check(tab, folder)
    tab.drag(0.2, 0.7)
    check(tab, folder)
    tab.page.select_option("#process", "0")
    check(tab, folder)


def test_filters_of_the_command_line_are_shown_and_kept(folder, visit):
    tab = visit(folder.page("trace --from 300ms -F 'serv*'"))
    assert tab.command() == "inject-report trace -F $'serv*' --from 300000000ns"
    check(tab, folder)
    tab.drag(0.3, 0.6)
    assert tab.command().count("--from") == 1
    check(tab, folder)


def test_a_job_shows_its_spread_and_leads_to_its_outlier(folder, visit):
    folder.run(
        "for rank in 0 1 2 3; do PMI_JOBID=1 PMI_RANK=$rank inject-run -q -o job ./shop $([ $rank != 2 ] || echo more) & done; wait"
    )
    tab = visit(folder.page("job"))
    spread = folder.summary("inject-report job")["job"]["spreads"]["heap_peak_bytes"]
    assert int(tab.table("spread")[0]["median"]) == spread["median"]
    tab.page.click("#spread tbody button")
    assert tab.command() == "inject-report job --rank 2"
    assert check(tab, folder)["heap"]["leaked_bytes"] > 4_000_000


def test_a_served_page_has_the_same_figures(folder, visit):
    with subprocess.Popen(
        ["inject-report", "trace", "--serve", "0"], cwd=folder.path, stderr=subprocess.PIPE
    ) as server:
        try:
            tab = visit(server.stderr.readline().split()[-1].decode())
            tab.drag(0.2, 0.7)
            check(tab, folder)
        finally:
            server.kill()
