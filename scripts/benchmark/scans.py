"""Scans for leaks, beside Valgrind's memcheck."""

import subprocess

from measure import SOURCES, Command, Summary, in_turn, inject, judge, ratios, run, show, summary, typed

MEMCHECK = ["valgrind", "--leak-check=full"]
FEW_BLOCKS = 1_000_000
MANY_BLOCKS = 10_000_000


def is_scanned(totals: Summary) -> bool:
    return totals["leaks"] is not None and not totals["leaks"]["unscanned"]


def scan_graph(blocks: int, shape: Command) -> tuple[float, float]:
    """The seconds for which the program waits, and the peak RSS of the largest process, the launcher, for each block."""
    peak_mib = run(inject("--leaks", "./graph", str(blocks), *shape)).peak_mib
    totals = summary()
    if totals["leaks"]["holders"][0]["retained_blocks"] != blocks + 1:
        raise SystemExit(f"the holders of graph.c are wrong: {totals['leaks']}")
    return totals["processes"][0]["scan_ns"] / 1e9, peak_mib * 2**20 / blocks


def scans(programs: dict[str, Command], rounds: int) -> None:
    for name in ("queries.sql", "objects.py"):
        command = programs[name]
        commands = {"alone": command, "--leaks": typed("--leaks") + command, "memcheck": MEMCHECK + command}
        runs = in_turn(commands, rounds, is_scanned)
        show(name, runs)
        ours, theirs = ([one.wall_s for one in runs[way]] for way in ("--leaks", "memcheck"))
        judge(f"{name}, --leaks, of memcheck's time", ratios(ours, theirs), 1 / 8, ".1%")

    subprocess.run(["cc", "-O2", "-g", SOURCES / "graph.c", "-o", "graph"], check=True)
    for name, shape in {"graph.c": [], "graph.c at random": ["random"]}.items():
        print(f"\n{name}")
        pairs = [(scan_graph(FEW_BLOCKS, shape), scan_graph(MANY_BLOCKS, shape)) for _ in range(rounds)]
        judge(f"{name}, seconds for a million blocks", [few[0] for few, _ in pairs], None, ".2f")
        judge(f"{name}, time for ten times the blocks", [many[0] / few[0] for few, many in pairs], 12, ".1f")
        judge(f"{name}, bytes for each of ten million", [many[1] for _, many in pairs], 100, ".0f")
