"""The benchmark. Run it through scripts/bench. It exits 1 if a figure is past its bound, or a trace is wrong."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace

from measure import (
    OUT,
    RELEASE,
    REPORT,
    ROOT,
    SOURCES,
    Command,
    Summary,
    added,
    in_turn,
    inject,
    judge,
    missed,
    on_one_core,
    ratios,
    run,
    show,
    summary,
    typed,
)
from page import page
from python_programs import python
from running import attaching
from scans import scans
from whole_command import builds, stacks

PAIRS = 4_000_000
STEPS = 3_000_000
HEAPTRACK = ["heaptrack", "-o", "out/heaptrack"]
PRELOAD = ["env", f"LD_PRELOAD={RELEASE}/libagent.so", "INJECT_OUTPUT=out/trace"]
PROGRAMS: dict[str, Command] = {
    "objects.py": ["/usr/bin/python3", f"{SOURCES}/objects.py"],
    "queries.sql": ["sqlite3", ":memory:", f".read '{SOURCES}/queries.sql'"],
    "templates.cpp": ["c++", "-O1", "-c", f"{SOURCES}/templates.cpp", "-o", "/dev/null"],
}
MOST_TRACE_MB = {"objects.py": 6, "queries.sql": 1.2}


def has_about(key: str, expected: int, share: float) -> Callable[[Summary], bool]:
    return lambda totals: bool(abs(totals["heap"][key] - expected) <= expected * share)


def counted_by_heaptrack(command: Command) -> int:
    run(HEAPTRACK + command)
    text = subprocess.check_output(["heaptrack_print", *OUT.glob("heaptrack*")], text=True)
    return int(text.rsplit("calls to allocation functions: ", 1)[1].split()[0])


def beside_heaptrack(name: str, command: Command, ways: dict[str, tuple[Command, float | None]], rounds: int) -> None:
    """`ways` maps a name to a command prefix and its bound, as a share of heaptrack's overhead."""
    commands = {"alone": command} | {way: prefix + command for way, (prefix, _) in ways.items()}
    expected = PAIRS if name.startswith("churn") else counted_by_heaptrack(command)
    runs = in_turn(commands | {"heaptrack": HEAPTRACK + command}, rounds, has_about("allocations", expected, 0.001))
    show(f"{name}, {expected:,} allocations", runs)
    for way, (_, most) in ways.items():
        judge(f"{name}, {way}, of heaptrack's added", ratios(added(runs, way), added(runs, "heaptrack")), most, ".1%")
    if name in MOST_TRACE_MB:
        judge(f"{name}, MB of trace", [one.disk_bytes / 1e6 for one in runs["inject"]], MOST_TRACE_MB[name], ".1f")
    if name == "churn.c":
        judge("churn.c, ns added to a pair", [seconds / PAIRS * 1e9 for seconds in added(runs, "inject")], None, ".0f")
        judge("churn.c, bytes an event", [one.disk_bytes / PAIRS / 2 for one in runs["inject"]], 6, ".1f")


def recording(rounds: int) -> None:
    ways: dict[str, tuple[Command, float | None]] = {
        "inject": (inject(), 1 / 5),
        "--stack-depth 0": (inject("--stack-depth", "0"), 1 / 12),
        "with the summary": (typed(), 1 / 8),
        "LD_PRELOAD": (PRELOAD, None),
        "--aggregate": (inject("--aggregate"), None),
    }
    beside_heaptrack("churn.c", ["./churn", str(PAIRS)], ways, rounds)
    beside_heaptrack("churn.c, 2 threads", ["./churn", str(PAIRS // 2), "2"], {"inject": ways["inject"]}, rounds)
    # heaptrack has no Python frames.
    native = ["--set", "PYTHON_FRAMES=no"]
    ways = {"inject": (inject(*native), 1 / 4), "with the summary": (typed(*native), 1 / 8)}
    for name in ("objects.py", "queries.sql"):
        beside_heaptrack(name, PROGRAMS[name], ways, rounds)
    del ways["inject"]
    beside_heaptrack("keeps.py", ["/usr/bin/python3", f"{SOURCES}/keeps.py"], ways, rounds)

    commands = {"alone": ["/bin/true"], "inject": inject("/bin/true"), "heaptrack": [*HEAPTRACK, "/bin/true"]}
    runs = in_turn(commands, rounds * 3, lambda totals: len(totals["processes"]) == 1)
    show("/bin/true", runs)
    judge("/bin/true, of heaptrack's added", ratios(added(runs, "inject"), added(runs, "heaptrack")), 1 / 15, ".1%")


def calls(rounds: int) -> None:
    program = ["./calls", str(STEPS)]
    peer = ["uftrace", "record", "-d", "out/uftrace", "-P", "."]
    commands = {"alone": program, "inject": inject("-F", "*") + program, "uftrace": peer + program}
    commands["with the summary"] = typed("-F", "*") + program
    commands |= {"--args": inject("--args", "*") + program, "uftrace -a": [*peer, "-a", *program]}
    runs = in_turn(commands, rounds, lambda totals: {STEPS, 2 * STEPS} <= {row["calls"] for row in totals["functions"]})
    show(f"calls.c, {3 * STEPS:,} calls", runs)
    judge("calls.c, of uftrace's added", ratios(added(runs, "inject"), added(runs, "uftrace")), 1 / 3, ".1%")
    whole = ratios(added(runs, "with the summary"), added(runs, "uftrace"))
    judge("calls.c, with the summary, of uftrace's added", whole, 1 / 3, ".1%")
    judge("calls.c, ns added to a call", [seconds / STEPS / 3 * 1e9 for seconds in added(runs, "inject")], None, ".0f")
    judge("calls.c, bytes an event", [one.disk_bytes / STEPS / 6 for one in runs["inject"]], 6, ".1f")
    judge("calls.c, --args, of uftrace's added", ratios(added(runs, "--args"), added(runs, "uftrace -a")), 1 / 3, ".1%")

    commands = {"alone": program, "all": inject("-F", "*") + program}
    commands["--min-duration"] = inject("-F", "*", "--min-duration", "1ms") + program
    runs = in_turn(commands, rounds, lambda totals: "main" in {row["name"] for row in totals["functions"]})
    show("calls.c, only the long calls", runs)
    judge(
        "calls.c, --min-duration, of all's added", ratios(added(runs, "--min-duration"), added(runs, "all")), 1, ".0%"
    )


def sampling(rounds: int) -> None:
    for name, command in ({"churn.c": ["./churn", str(PAIRS)]} | PROGRAMS).items():
        run(inject() + command)
        # With a few hundred samples, an estimate is off by a twentieth.
        is_right = has_about("bytes_allocated", summary()["heap"]["bytes_allocated"], 0.25)
        commands = {"alone": command, "--sample 512K": inject("--sample", "512K") + command}
        if name == "churn.c":
            commands["heaptrack"] = HEAPTRACK + command
        runs = in_turn(commands, rounds * 3, is_right)
        show(name, runs)
        whole = added(runs, "heaptrack") if name == "churn.c" else [one.wall_s for one in runs["alone"]]
        what, most = ("of heaptrack's added", 0.01) if name == "churn.c" else ("added", 0.03)
        judge(f"{name}, sampled, {what}", ratios(added(runs, "--sample 512K"), whole), most, ".1%")
        if name != "churn.c":
            # A machine whose speed drifts hides a few percent from runs that follow each other.
            preloaded = [*PRELOAD, "INJECT_SAMPLE=512K", "INJECT_RESIDENCY=no", *command]
            pairs = [on_one_core(command, preloaded) for _ in range(rounds)]
            if not is_right(summary()):
                sys.exit(f"the totals of {preloaded} are wrong")
            judge(f"{name}, sampled, the program's CPU", [ours / alone - 1 for alone, ours in pairs], 0.02, ".1%")


def own_peak_mib(prefix: Command, threads: int) -> float:
    """The peak RSS of the program, without the launcher."""
    if not prefix:
        return run(["./churn", "200000", str(threads)]).peak_mib
    run([*prefix, "./churn", "200000", str(threads)])
    return float(summary()["processes"][0]["rss_peak_bytes"] / 2**20)


def threads(rounds: int) -> None:
    cpu_s: dict[int, list[float]] = {}
    for count in (1, 2, 8, 64):
        command = ["./churn", str(2 * PAIRS // count), str(count)]
        commands = {"alone": command, "inject": inject() + command}
        runs = in_turn(commands, rounds, has_about("allocations", 2 * PAIRS, 0.001))
        show(f"churn.c, {count} threads", runs)
        cpu_s[count] = [ours.cpu_s - alone.cpu_s for alone, ours in zip(*runs.values(), strict=True)]
        judge(f"{count} threads, CPU added to an event, of one's", ratios(cpu_s[count], cpu_s[1]), 1.5, ".2f")
    one, many = ([own_peak_mib(inject(), count) - own_peak_mib([], count) for _ in range(rounds)] for count in (1, 65))
    judge("MiB added to the program", one, 8, ".1f")
    judge("MiB added for each busy thread", [(mib - statistics.median(one)) / 64 for mib in many], 1, ".2f")


def reports(rounds: int) -> None:
    their_bytes = run(HEAPTRACK + PROGRAMS["objects.py"]).disk_bytes
    peer = ["heaptrack_print", *map(str, OUT.glob("heaptrack*"))]
    our_bytes = run(inject() + PROGRAMS["objects.py"], keep_output=True).disk_bytes - their_bytes
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(replace(run(REPORT, keep_output=True), disk_bytes=our_bytes))
        theirs.append(replace(run(peer, keep_output=True), disk_bytes=their_bytes))
    show("reports of objects.py", {"inject-report": ours, "heaptrack_print": theirs})
    shares = ratios([one.wall_s for one in ours], [one.wall_s for one in theirs])
    judge("report, of heaptrack_print's time", shares, 1, ".2f")

    def read(command: Command) -> list[list[float]]:
        run(command)
        runs = [run(REPORT, keep_output=True) for _ in range(rounds)]
        return [[one.wall_s for one in runs], [one.peak_mib for one in runs]]

    short, long = (read(inject("./churn", str(pairs))) for pairs in (PAIRS // 2, PAIRS * 5))
    judge("report of ten times the events, time", ratios(long[0], short[0]), 11, ".1f")
    judge("report of ten times the events, memory", ratios(long[1], short[1]), 1.1, ".2f")
    job = 'for rank in $(seq 1000); do PMI_JOBID=1 PMI_RANK=$rank "$@"; done'
    judge("report of 1,000 ranks, seconds", read(["sh", "-c", job, "sh", *inject("./churn", "10000")])[0], 10, ".1f")


def instructions(command: Command, preload: str) -> int:
    callgrind = ["valgrind", "--tool=callgrind", "--smc-check=all", "--callgrind-out-file=/dev/null"]
    done = subprocess.run(
        callgrind + command, check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": preload}
    )
    return int(done.stderr.rsplit(b"refs:", 1)[1].replace(b",", b""))


def subscribing(_rounds: int) -> None:
    """Counts instructions, because the system calls' own time would hide the difference."""
    ours = [f"-I{ROOT}/agent/include", f"-L{RELEASE}", f"-Wl,-rpath,{RELEASE}", "-lagent"]
    counts: dict[str, float] = {}
    print("\nmaps.c with an empty subscriber")
    for name, flags in {"UCM": ["-DUCM", "-Wl,--no-as-needed", "-lucm", "-lucs"], "inject": ours}.items():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", SOURCES / "libempty.c", "-o", name, *flags], check=True)
        few, many = (instructions(["./maps", str(pairs)], f"./{name}") for pairs in (10_000, 20_000))
        judge(f"{name}, instructions for an mmap and munmap", [(many - few) / 10_000], counts.get("UCM"), ".0f")
        counts[name] = (many - few) / 10_000


def leaks(rounds: int) -> None:
    scans(PROGRAMS, rounds)


def main() -> int:
    rounds = next((int(word) for word in sys.argv[1:] if word.isdigit()), 11)
    every_part = (
        recording,
        calls,
        sampling,
        threads,
        builds,
        reports,
        stacks,
        subscribing,
        attaching,
        python,
        leaks,
        page,
    )
    parts = {part.__name__: part for part in every_part}
    chosen = [word for word in sys.argv[1:] if not word.isdigit()] or list(parts)
    if not set(chosen) <= set(parts):
        sys.exit(f"the parts are {', '.join(parts)}")
    os.environ["PYTHONMALLOC"] = "malloc"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in ("churn", "calls", "maps", "stacks", "forks"):
            subprocess.run(["cc", "-O2", "-g", "-pthread", SOURCES / f"{name}.c", "-o", name], check=True)
        for name in chosen:
            parts[name](rounds)
    print(f"\npast their bounds: {'; '.join(missed) or 'none'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
