"""Scans for leaks, beside Valgrind's memcheck."""

import subprocess

from measure import SOURCES, Command, Summary, in_turn, inject, judge, ratios, run, show, summary

MEMCHECK = ["valgrind", "--leak-check=full"]
FEW_BLOCKS = 1_000_000
MANY_BLOCKS = 10_000_000


def is_scanned(totals: Summary) -> bool:
    return totals["leaks"] is not None and not totals["leaks"]["unscanned"]


def scan_graph(blocks: int) -> tuple[float, float]:
    """The seconds for which the program waits, and the peak RSS of the largest process, the launcher, for each block."""
    peak_mib = run(inject("--leaks", "./graph", str(blocks))).peak_mib
    totals = summary()
    if totals["leaks"]["holders"][0]["retained_blocks"] != blocks + 1:
        raise SystemExit(f"the holders of graph.c are wrong: {totals['leaks']}")
    return totals["processes"][0]["scan_ns"] / 1e9, peak_mib * 2**20 / blocks


def scans(programs: dict[str, Command], rounds: int) -> None:
    with_summary = [word for word in inject("--leaks") if word != "-q"]
    for name in ("queries.sql", "objects.py"):
        command = programs[name]
        commands = {"alone": command, "--leaks": with_summary + command, "memcheck": MEMCHECK + command}
        runs = in_turn(commands, rounds, is_scanned)
        show(name, runs)
        ours, theirs = ([one.wall_s for one in runs[way]] for way in ("--leaks", "memcheck"))
        judge(f"{name}, --leaks, of memcheck's time", ratios(ours, theirs), 1 / 8, ".1%")

    print("\ngraph.c")
    subprocess.run(["cc", "-O2", "-g", SOURCES / "graph.c", "-o", "graph"], check=True)
    pairs = [(scan_graph(FEW_BLOCKS), scan_graph(MANY_BLOCKS)) for _ in range(rounds)]
    judge("scan of a million blocks, seconds", [few[0] for few, _ in pairs], None, ".2f")
    judge("scan of ten times the blocks, time", [many[0] / few[0] for few, many in pairs], 12, ".1f")
    judge("scan of ten million blocks, bytes for each", [many[1] for _, many in pairs], 100, ".0f")
