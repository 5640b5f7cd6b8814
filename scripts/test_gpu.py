"""Compares what inject records on a real GPU with what the programs know they hold. Run it through scripts/test-gpu.

Each program prints, as JSON, the peak and the leak that it expects in one space.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = Path(sys.argv[1] if len(sys.argv) > 1 else ROOT / "target/release").resolve()
SOURCES = ROOT / "tests/cuda/real"
TORCH = [sys.executable, str(SOURCES / "with_torch.py")]

CASES: list[tuple[str, dict[str, str], list[str]]] = [
    ("static cudart", {}, ["./static"]),
    ("shared cudart", {}, ["./shared"]),
    ("shared cudart, reloc", {"INJECT_CUDA_HOOK_MODE": "reloc"}, ["./shared"]),
    ("shared cudart, both", {"INJECT_CUDA_HOOK_MODE": "patch,reloc"}, ["./shared"]),
    ("device reset", {}, ["./static", "reset"]),
    ("PyTorch", {}, TORCH),
    ("PyTorch, expandable segments", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, TORCH),
    ("PyTorch, cudaMallocAsync", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, TORCH),
    ("PyTorch, pinned", {}, [*TORCH, "pinned"]),
    ("CuPy", {}, [sys.executable, str(SOURCES / "with_cupy.py")]),
]


def output(command: list[str], variables: dict[str, str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables).stdout


def flaw(variables: dict[str, str], command: list[str]) -> str | None:
    """What is wrong with the recording of a command, if anything is."""
    try:
        expected = json.loads(
            output([f"{RELEASE}/inject-run", "-q", "--overwrite", "-o", "trace", *command], variables)
        )
        summary = json.loads(output([f"{RELEASE}/inject-report", "trace", "--format", "json"], {}))
    except subprocess.CalledProcessError as error:
        return str(error)
    recorded = [{key: place[key] for key in expected} for place in summary["gpu"]["devices"]]
    if expected not in recorded:
        return f"expected {expected}, recorded {recorded}"
    # Python's packages run ldconfig, which is static.
    gaps = [warning for warning in summary["warnings"] if "ldconfig" not in warning and "no names" not in warning]
    return f"incomplete: {gaps}" if gaps else None


def main() -> int:
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for linkage in ("static", "shared"):
            output(["nvcc", "-g", "-cudart", linkage, str(SOURCES / "blocks.cu"), "-o", linkage], {})
        for name, variables, command in CASES:
            problem = flaw(variables, command)
            print(f"{name}: {problem or 'ok'}", flush=True)
            failures += problem is not None
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
