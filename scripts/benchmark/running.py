"""Attaching to a process that is running, beside gdb, through which heaptrack and memray attach."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from measure import OUT, SOURCES, Command, inject, judge, summary


@dataclass
class Reading:
    longest_pause_ms: float
    cpu_ns_for_a_step: float


class Program:
    """A running `pauses.c`."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process
        self.pid = str(process.pid)

    def read(self) -> Reading:
        """What has happened since the last reading."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(b"?")
        longest_ns, steps, cpu_ns = map(int, self.process.stdout.readline().split())
        return Reading(longest_ns / 1e6, cpu_ns / steps)


@contextmanager
def started(command: Command) -> Iterator[Program]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        program = Program(process)
        program.read()
        yield program


def pauses_ms(program: Program, *options: str) -> tuple[float, float]:
    """The longest pause while attaching, and that while letting go."""
    shutil.rmtree(OUT / "trace", ignore_errors=True)
    program.read()
    with subprocess.Popen(inject(*options, "--pid", program.pid), stderr=subprocess.PIPE) as attacher:
        assert attacher.stderr
        if b"attached" not in attacher.stderr.readline():
            sys.exit("inject-run has not attached")
        attaching_ms = program.read().longest_pause_ms
        attacher.send_signal(signal.SIGINT)
        if warning := attacher.stderr.read():
            sys.exit(warning.decode())
    letting_go_ms = program.read().longest_pause_ms
    if attacher.returncode != 0 or summary()["heap"]["allocations"] == 0:
        sys.exit("the attachment has recorded nothing")
    return attaching_ms, letting_go_ms


def attaching(rounds: int) -> None:
    subprocess.run(["cc", "-O2", "-g", "-pthread", SOURCES / "pauses.c", "-o", "pauses"], check=True)
    for sleepers in (0, 100):
        print(f"\npauses.c, beside {sleepers} sleeping threads")
        ours, theirs = [], []
        for _ in range(rounds):
            with started(["./pauses", str(sleepers)]) as program:
                ours.append(pauses_ms(program))
                subprocess.run(["gdb", "-nx", "-batch", "-p", program.pid], check=True, capture_output=True)
                theirs.append(program.read().longest_pause_ms)
        judge(f"{sleepers} sleepers, longest pause at attach, ms", [pair[0] for pair in ours], 100, ".1f")
        judge(f"{sleepers} sleepers, longest pause at letting go, ms", [pair[1] for pair in ours], 100, ".1f")
        judge(f"{sleepers} sleepers, longest pause under gdb, ms", theirs, None, ".1f")

    print("\npauses.c after letting go, on one core with a copy that was left alone")
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), "./pauses"]
    added = []
    for _ in range(rounds):
        with started(pinned) as alone, started(pinned) as visited:
            pauses_ms(visited, "-F", "*")
            alone.read()
            visited.read()
            time.sleep(1)
            added.append(visited.read().cpu_ns_for_a_step / alone.read().cpu_ns_for_a_step - 1)
    judge("CPU time added after letting go", added, 0.01, ".1%")
