"""Installs packages from conda-forge into a folder. scripts/toolchain runs it, in an environment with py-rattler."""

import argparse
import asyncio
import os
from pathlib import Path

import rattler  # type: ignore[import-not-found]


async def install(prefix: Path, cache: Path, specs: list[str], with_dependencies: bool) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()),
    )
    if not with_dependencies:
        names = {spec.partition("=")[0] for spec in specs}
        records = [record for record in records if record.name.normalized in names]
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="the folder to install into")
    parser.add_argument("--cache", type=Path, required=True, help="the folder that keeps downloads")
    parser.add_argument("--no-deps", action="store_true", help="install only the packages that are named")
    parser.add_argument("specs", nargs="+", metavar="NAME=VERSION")
    options = parser.parse_args()
    asyncio.run(install(options.prefix, options.cache, options.specs, not options.no_deps))
    # One of py-rattler's threads may still be calling into Python, which would abort an interpreter that is finalizing.
    os._exit(0)


if __name__ == "__main__":
    main()
