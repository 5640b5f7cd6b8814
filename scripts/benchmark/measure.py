"""Runs commands in turn, and prints the results."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
SOURCES = ROOT / "tests/workloads"
OUT = Path("out")
REPORT = [f"{RELEASE}/inject-report", "out/trace"]

Command = list[str]
Summary = dict[str, Any]
missed: list[str] = []


@dataclass
class Run:
    wall_s: float
    cpu_s: float
    """The CPU time of all the command's processes."""
    peak_mib: float
    """The peak RSS of its largest process."""
    disk_bytes: int


def typed(*options: str) -> Command:
    """The command as users type it, which ends with a summary."""
    return [f"{RELEASE}/inject-run", "-o", "out/trace", *options]


def inject(*options: str) -> Command:
    return typed("-q", *options)


def run(command: Command, keep_output: bool = False) -> Run:
    if not keep_output:
        shutil.rmtree(OUT, ignore_errors=True)
        OUT.mkdir()
    # GNU time measures the peak, because a direct child would inherit this process's own.
    timed = ["/usr/bin/time", "--format=%M", "--output=peak", *command]
    start = time.perf_counter()
    with subprocess.Popen(timed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    wall_s = time.perf_counter() - start
    if status != 0:
        sys.exit(f"{command} has failed")
    disk_bytes = sum(path.stat().st_size for path in OUT.rglob("*") if path.is_file())
    return Run(wall_s, usage.ru_utime + usage.ru_stime, int(Path("peak").read_text()) / 1024, disk_bytes)


def on_one_core(*commands: Command) -> list[float]:
    """Each command's CPU seconds when all share one core, so that changes in its speed affect them alike."""
    shutil.rmtree(OUT / "trace", ignore_errors=True)
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    children = [subprocess.Popen(pinned + command, stdout=subprocess.DEVNULL) for command in commands]
    ends = [os.wait4(child.pid, 0) for child in children]
    if any(status != 0 for _, status, _ in ends):
        sys.exit(f"one of {commands} has failed")
    return [usage.ru_utime + usage.ru_stime for _, _, usage in ends]


def summary() -> Summary:
    result: Summary = json.loads(subprocess.check_output([*REPORT, "--format", "json", "--top", "0"]))
    if not result["complete"] or result["heap"]["unmatched_frees"]:
        sys.exit(f"events were lost: {result['warnings']}")
    return result


def in_turn(commands: dict[str, Command], rounds: int, is_right: Callable[[Summary], bool]) -> dict[str, list[Run]]:
    """Alternates the commands, so that slow spells affect them alike. Checks every trace's totals."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(run(command))
            if (OUT / "trace").exists() and not is_right(summary()):
                sys.exit(f"the totals of {command} are wrong: {summary()['heap']}")
    return runs


def show(title: str, runs: dict[str, list[Run]]) -> None:
    print(f"\n{title}\n  {'':22}{'wall':>11}{'CPU':>11}{'peak':>12}{'on disk':>12}")
    for name, own in runs.items():
        wall, cpu, peak, disk = (statistics.median(vars(one)[key] for one in own) for key in vars(own[0]))
        print(f"  {name:22}{wall * 1e3:8.1f} ms{cpu * 1e3:8.1f} ms{peak:8.1f} MiB{disk / 1e6:9.2f} MB", flush=True)


def added(runs: dict[str, list[Run]], name: str) -> list[float]:
    """The seconds over the program alone, in each round."""
    return [own.wall_s - alone.wall_s for own, alone in zip(runs[name], runs["alone"], strict=True)]


def ratios(parts: list[float], wholes: list[float]) -> list[float]:
    return [part / whole for part, whole in zip(parts, wholes, strict=True)]


def judge(what: str, values: list[float], most: float | None, form: str) -> None:
    """Prints the median with the least and the greatest, and notes whether it is within its bound."""
    median = statistics.median(values)
    verdict = "" if most is None else f", bound {most:{form}}" + (": MISSED" if median > most else "")
    print(f"  {what}: {median:{form}} ({min(values):{form}} to {max(values):{form}}){verdict}", flush=True)
    if most is not None and median > most:
        missed.append(what)
