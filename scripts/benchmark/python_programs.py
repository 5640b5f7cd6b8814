"""Python programs, beside memray. Both tools record native and Python frames, and neither prints a report."""

import os

from measure import ROOT, SOURCES, Command, Summary, added, in_turn, inject, judge, ratios, show

PYTHON = f"{ROOT}/target/python/bin/python"
MEMRAY = [PYTHON, "-m", "memray", "run", "--quiet", "--native", "-o", "out/memray"]


def has_python_frames(totals: Summary) -> bool:
    return totals["imports"] is not None


def python(rounds: int) -> None:
    for name in ("orders.py", "objects.py"):
        script = f"{SOURCES}/{name}"
        command = [PYTHON, script]
        ways: dict[str, tuple[Command, Command]] = {
            "by default": ([], []),
            "with objects": (["--python-objects"], ["--trace-python-allocators"]),
        }
        commands = {"alone": command}
        for way, (ours, theirs) in ways.items():
            commands[f"inject, {way}"] = inject(*ours, *command)
            commands[f"memray, {way}"] = [*MEMRAY, *theirs, script]
        # The other parts have Python use malloc for everything, which users do not.
        before, os.environ["PYTHONMALLOC"] = os.environ["PYTHONMALLOC"], "pymalloc"
        runs = in_turn(commands, rounds, has_python_frames)
        os.environ["PYTHONMALLOC"] = before
        show(name, runs)
        for way in ways:
            shares = ratios(added(runs, f"inject, {way}"), added(runs, f"memray, {way}"))
            judge(f"{name}, {way}, of memray's added", shares, 1 / 5, ".1%")
