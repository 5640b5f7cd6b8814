"""Compares what inject records on a real GPU with what the programs know they hold. Run it through scripts/test-gpu.

The last line of JSON that a program prints is what it expects in a row of the summary's `devices`, or a list of those.
GPU images often have an old Python, so this keeps to what 3.7 can run.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "tests/cuda/real"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin")


@dataclass
class Check:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    # More options for inject-run, and the part of the summary that the program's figures are for.
    options: list[str] = field(default_factory=list)
    section: str = "gpu"


@dataclass
class Part:
    """Checks that need the same software. They are skipped if `probe` fails, and fail if a step of `build` does."""

    name: str
    probe: list[str]
    checks: list[Check]
    build: list[list[str]] = field(default_factory=list)


def python(script: str, *arguments: str) -> list[str]:
    return [sys.executable, str(SOURCES / script), *arguments]


DRIVER_PROBE = python("with_driver.py", "probe")
PARTS = [
    Part("the CUDA driver", DRIVER_PROBE, [Check("leak, pools and a failure", python("with_driver.py"))]),
    Part(
        "nvcc",
        DRIVER_PROBE if NVCC else ["nvcc", "--version"],
        [
            Check("static runtime", ["./static"]),
            Check("shared runtime", ["./shared"]),
            Check("shared runtime, reloc", ["./shared"], {"INJECT_CUDA_HOOK_MODE": "reloc"}),
            Check("shared runtime, both", ["./shared"], {"INJECT_CUDA_HOOK_MODE": "patch,reloc"}),
            Check("device reset", ["./static", "reset"]),
        ],
        build=[
            [str(NVCC), "-g", "-cudart", linkage, str(SOURCES / "blocks.cu"), "-o", linkage]
            + [f"-Xlinker=-rpath={Path(str(NVCC)).resolve().parent.parent / folder}" for folder in ("lib64", "lib")]
            for linkage in ("static", "shared")
        ],
    ),
    Part(
        "PyTorch",
        [sys.executable, "-c", "import sys, torch; torch.cuda.is_available() or sys.exit('it sees no GPU')"],
        [
            Check("caching allocator", python("with_torch.py")),
            Check("segments", python("with_torch.py"), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
            Check("cudaMallocAsync", python("with_torch.py"), {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
            Check("pinned", python("with_torch.py", "pinned")),
            Check("tensors", python("with_tensors.py"), options=["--tensors"], section="tensor"),
        ],
    ),
    Part(
        "CuPy",
        [sys.executable, "-c", "import cupy; cupy.cuda.runtime.getDeviceCount()"],
        [Check("memory pool", python("with_cupy.py"))],
    ),
]


class Failed(Exception):
    """A command has failed, or a recording is wrong."""


def output(command: list[str], variables: dict[str, str] | None = None) -> str:
    try:
        environment = {**os.environ, **(variables or {})}
        done = subprocess.run(command, check=False, capture_output=True, text=True, env=environment)
    except OSError as error:
        raise Failed(f"{command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise Failed((done.stderr.strip().splitlines() or [f"{command[0]} exits {done.returncode}"])[-1])
    return done.stdout


def commands_in(build: Path) -> Path:
    """The folder with the commands of a build or an archive, provided that they run on this machine's glibc."""
    if build.is_file():
        output(["tar", "--strip-components=1", "-xzf", str(build)])
        build = Path.cwd()
    folder = build / "bin" if (build / "bin").is_dir() else build
    output([str(folder / "inject-run"), "--version"])
    return folder


def find_commands(given: Path | None) -> Path:
    installed = [Path(path).parent for path in [shutil.which("inject-run")] if path]
    builds = [given] if given else [ROOT / "target/release", *ROOT.glob("target/dist/*.tar.gz"), *installed]
    reasons = []
    for build in builds:
        try:
            return commands_in(build)
        except Failed as error:
            reasons.append(str(error))
    sys.exit("\n".join(["no build runs here; make one with cargo build --release, or bring scripts/dist's", *reasons]))


def verify(check: Check, commands: Path) -> None:
    record = [str(commands / "inject-run"), "-q", "--overwrite", "-o", "trace", *check.options, "--", *check.command]
    printed = [line for line in output(record, check.variables).splitlines() if line.startswith(("{", "["))]
    if not printed:
        raise Failed("the program printed no figures")
    expected = json.loads(printed[-1])
    summary = json.loads(output([str(commands / "inject-report"), "trace", "--format", "json"]))
    for row in expected if isinstance(expected, list) else [expected]:
        # A row without a space is about the section as a whole.
        places = summary[check.section]["devices"] if "space" in row else [summary[check.section]]
        recorded = [{key: place.get(key) for key in row} for place in places]
        if row not in recorded:
            raise Failed(f"expected {row}, recorded {recorded}")
    # Python's packages run ldconfig, which is static, so the trace need not be complete.
    gaps = [warning for warning in summary["warnings"] if "ldconfig" not in warning and "no names" not in warning]
    if gaps and not summary["complete"]:
        raise Failed(f"incomplete: {gaps}")


def run_part(part: Part, commands: Path) -> list[str]:
    """Prints and returns the outcome of each check: passed, failed or skipped."""
    outcome = "skipped"
    try:
        output(part.probe)
        outcome = "failed"
        for step in part.build:
            output(step)
    except Failed as error:
        print(f"{part.name}: {outcome}: {error}", flush=True)
        return [outcome] * len(part.checks)
    outcomes = []
    for check in part.checks:
        try:
            verify(check, commands)
            outcomes.append("passed")
            print(f"{part.name}, {check.name}: passed", flush=True)
        except Failed as error:
            outcomes.append("failed")
            print(f"{part.name}, {check.name}: failed: {error}", flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description="Checks GPU recording on a real GPU.")
    parser.add_argument("build", nargs="?", type=Path, help="a folder with inject-run, or a release archive")
    given = parser.parse_args().build
    given = given and given.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        commands = find_commands(given)
        outcomes = [outcome for part in PARTS for outcome in run_part(part, commands)]
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "failed", "skipped")))
    return 0 if "passed" in outcomes and "failed" not in outcomes else 1


if __name__ == "__main__":
    sys.exit(main())
