"""Python programs, beside memray. Both tools record native and Python frames, and neither prints a report."""

import os

from measure import ROOT, SOURCES, Command, Summary, added, in_turn, inject, judge, ratios, show

PYTHON = f"{ROOT}/target/python/bin/python"
MEMRAY = [PYTHON, "-m", "memray", "run", "--quiet", "--native", "-o", "out/memray"]


def has_python_frames(totals: Summary) -> bool:
    return totals["imports"] is not None


def beside_memray(name: str, allocator: str, ours: Command, theirs: Command, rounds: int) -> None:
    script = f"{SOURCES}/{name}"
    commands = {
        "alone": [PYTHON, script],
        "inject": inject(*ours, PYTHON, script),
        "memray": [*MEMRAY, *theirs, script],
    }
    before, os.environ["PYTHONMALLOC"] = os.environ["PYTHONMALLOC"], allocator
    runs = in_turn(commands, rounds, has_python_frames)
    os.environ["PYTHONMALLOC"] = before
    title = " ".join([name, *ours, f"with {allocator}"])
    show(title, runs)
    judge(f"{title}, of memray's added", ratios(added(runs, "inject"), added(runs, "memray")), 1 / 5, ".1%")


def python(rounds: int) -> None:
    # With Python's own allocator, objects.py makes so few heap calls that neither tool adds a time that can be measured.
    for name, allocator in (("orders.py", "pymalloc"), ("objects.py", "malloc")):
        beside_memray(name, allocator, [], [], rounds)
        beside_memray(name, "pymalloc", ["--python-objects"], ["--trace-python-allocators"], rounds)
