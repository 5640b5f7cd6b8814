"""The command as users type it, with its summary: on large programs, and on many short processes."""

import statistics
import subprocess
from collections.abc import Callable

from measure import OUT, REPORT, SOURCES, Command, Summary, in_turn, inject, judge, ratios, run, show, typed

COMMANDS = 1000
FORKS = 5000


def has_processes(least: int) -> Callable[[Summary], bool]:
    return lambda totals: len(totals["processes"]) >= least and totals["heap"]["allocations"] > 0


def beside_alone(name: str, command: Command, ways: dict[str, tuple[Command, float]], rounds: int, least: int) -> None:
    """`ways` maps a name to a command prefix and its bound, as a multiple of the time alone."""
    commands = {"alone": command} | {way: prefix + command for way, (prefix, _) in ways.items()}
    # The first run fills the caches.
    for own in commands.values():
        run(own)
    runs = in_turn(commands, rounds, has_processes(least))
    show(name, runs)
    for way, (_, most) in ways.items():
        times = ratios([one.wall_s for one in runs[way]], [one.wall_s for one in runs["alone"]])
        judge(f"{name}, {way}, times the time alone", times, most, ".2f")
    if name == "rustc -O":
        alone = statistics.median(one.peak_mib for one in runs["alone"])
        judge("rustc -O, MiB more RSS", [one.peak_mib - alone for one in runs["inject"]], 32, ".0f")


def builds(rounds: int) -> None:
    rustc = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip() + "/bin/rustc"
    ways = {"inject": (typed(), 1.4), "--sample 512K": (typed("--sample", "512K"), 1.05)}
    beside_alone("rustc -O", [rustc, "-O", f"{SOURCES}/generic.rs", "-o", "generic"], ways, rounds, 1)
    short = {"inject": (typed(), 2.5)}
    beside_alone("rustc --version", [rustc, "--version"], short, rounds * 3, 1)
    beside_alone("forks.c", ["./forks", str(FORKS)], short, rounds, FORKS)
    beside_alone("commands.sh", ["sh", f"{SOURCES}/commands.sh"], short, rounds, COMMANDS)


def stacks(rounds: int) -> None:
    print("\nreports of stacks.c")
    run(inject("./stacks"))
    formats = {name: ["--format", name] for name in ("json", "text", "massif", "pprof", "html")}
    formats |= {"--tree": ["--tree", "bottom-up"], "--diff": ["--diff", "out/trace"]}
    commands = {name: [*REPORT, *options, "-o", str(OUT / "report")] for name, options in formats.items()}
    runs = [{name: run(command, keep_output=True) for name, command in commands.items()} for _ in range(rounds)]
    judge("json, seconds", [own["json"].wall_s for own in runs], None, ".2f")
    for name in list(commands)[1:]:
        judge(f"{name}, times the JSON's time", [own[name].wall_s / own["json"].wall_s for own in runs], 3, ".1f")
        judge(f"{name}, MB", [own[name].peak_mib * 2**20 / 1e6 for own in runs], 1000, ".0f")
