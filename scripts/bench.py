"""Compares what recording costs with heaptrack, and subscribing with UCM. Run it through scripts/bench.

Exits 1 if inject adds more than a third of the time that heaptrack does, loses an event, or adds more
instructions than UCM.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
SOURCES = ROOT / "tests/workloads"
MOST_OF_HEAPTRACK = 1 / 3
PAIRS = 100_000

WORKLOADS: dict[str, list[str]] = {
    "churn.c": ["./churn", "5000000"],
    "objects.py": ["/usr/bin/python3", str(SOURCES / "objects.py")],
    "queries.sql": ["sqlite3", ":memory:", f".read '{SOURCES / 'queries.sql'}'"],
}
TOOLS: dict[str, list[str]] = {
    "alone": [],
    "inject-run": [str(RELEASE / "inject-run"), "-o", "out/trace"],
    "inject-run -q": [str(RELEASE / "inject-run"), "-q", "-o", "out/trace"],
    "LD_PRELOAD": ["env", f"LD_PRELOAD={RELEASE / 'libagent.so'}", "INJECT_OUTPUT=out/trace"],
    "heaptrack": ["heaptrack", "-o", "out/heaptrack"],
}


def measure(command: list[str]) -> tuple[float, int]:
    """The seconds that a command takes, and the bytes that it leaves."""
    out = Path("out")
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONMALLOC": "malloc"})
    seconds = time.perf_counter() - start
    return seconds, sum(path.stat().st_size for path in out.rglob("*") if path.is_file())


def recorded_allocations() -> int:
    report = [str(RELEASE / "inject-report"), "out/trace", "--format", "json", "--top", "0"]
    summary = json.loads(subprocess.run(report, check=True, capture_output=True).stdout)
    if not summary["complete"]:
        sys.exit(f"events were lost: {summary['warnings']}")
    return int(summary["heap"]["allocations"])


def compare(name: str, command: list[str], rounds: int) -> bool:
    """Prints a workload's rows, and says whether inject is within its bound."""
    times: dict[str, list[float]] = {tool: [] for tool in TOOLS}
    sizes: dict[str, int] = {}
    allocations = 0
    # The tools take turns, so that a slow spell of the machine hits them alike.
    for _ in range(rounds):
        for tool, prefix in TOOLS.items():
            seconds, sizes[tool] = measure(prefix + command)
            times[tool].append(seconds)
            if Path("out/trace").exists():
                allocations = recorded_allocations()
    # Whatever else the machine does only ever adds time.
    best = {tool: min(seconds) for tool, seconds in times.items()}
    share = {tool: (best[tool] - best["alone"]) / (best["heaptrack"] - best["alone"]) for tool in TOOLS}
    print(f"\n{name}, {allocations:,} allocations")
    print(f"  {'':14}{'best':>9}{'median':>9}{'added, of heaptrack':>22}{'on disk':>11}")
    for tool in TOOLS:
        both = f"{best[tool]:7.2f} s{statistics.median(times[tool]):7.2f} s"
        print(f"  {tool:14}{both}{share[tool]:22.0%}{sizes[tool] / 1e6:8.1f} MB", flush=True)
    return all(share[tool] <= MOST_OF_HEAPTRACK for tool in TOOLS if tool != "heaptrack")


def instructions(command: list[str], preload: str) -> int:
    callgrind = ["valgrind", "--tool=callgrind", "--smc-check=all", "--callgrind-out-file=/dev/null"]
    run = subprocess.run(callgrind + command, check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": preload})
    return int(run.stderr.rsplit(b"refs:", 1)[1].replace(b",", b""))


def compare_subscribers(rounds: int) -> bool:
    """Prints what an empty subscriber adds to maps.c, and says whether ours adds no more than UCM's."""
    ours = [f"-I{ROOT / 'agent/include'}", f"-L{RELEASE}", f"-Wl,-rpath,{RELEASE}", "-lagent"]
    for name, flags in {"inject": ours, "UCM": ["-DUCM", "-Wl,--no-as-needed", "-lucm", "-lucs"]}.items():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", SOURCES / "libempty.c", "-o", name, *flags], check=True)
    preloads = {"alone": "", "inject": "./inject", "UCM": "./UCM"}
    times: dict[str, list[float]] = {name: [] for name in preloads}
    # The difference is small beside the system calls, so there are many short turns.
    for _ in range(rounds * 5):
        for name, preload in preloads.items():
            start_up = measure(["env", f"LD_PRELOAD={preload}", "./maps", "0"])[0]
            times[name].append(measure(["env", f"LD_PRELOAD={preload}", "./maps", str(PAIRS)])[0] - start_up)
    counts: dict[str, int] = {}
    print("\nmaps.c with an empty subscriber, for each mmap and munmap")
    for name, preload in preloads.items():
        few, many = (instructions(["./maps", str(pairs)], preload) for pairs in (10_000, 20_000))
        counts[name] = round((many - few) / 10_000)
        best, median = min(times[name]) / PAIRS * 1e9, statistics.median(times[name]) / PAIRS * 1e9
        print(f"  {name:14}{best:7.0f} ns at best{median:7.0f} ns median{counts[name]:7} instructions")
    return counts["inject"] <= counts["UCM"]


def main() -> int:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in ("churn", "maps"):
            subprocess.run(["cc", "-O2", "-g", "-pthread", SOURCES / f"{name}.c", "-o", name], check=True)
        within = [compare(name, command, rounds) for name, command in WORKLOADS.items()]
        within.append(compare_subscribers(rounds))
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
