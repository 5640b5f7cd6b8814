"""Compares the time that inject and heaptrack add to each workload. Run it through scripts/bench.

Exits 1 if inject adds more than a third of what heaptrack does, or loses an event.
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


def main() -> int:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run(["cc", "-O2", "-g", "-pthread", str(SOURCES / "churn.c"), "-o", "churn"], check=True)
        within = [compare(name, command, rounds) for name, command in WORKLOADS.items()]
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
