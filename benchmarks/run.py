"""Runs the speed benchmarks, prints their tables, and writes them and their plots to a folder."""

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))  # for the plots' style

import cpuinfo
import jax

import epoch
import estimators
import interfaces
import peers
import targets
from timing import Budget

SUITES = {
    "targets": targets.run,
    "peers": peers.run,
    "estimators": estimators.run,
    "interfaces": interfaces.run,
}


def machine() -> str:
    device = jax.devices()[0]
    hardware = device.device_kind
    if device.platform == "cpu":
        hardware = f"{os.cpu_count()} cores of {cpuinfo.get_cpu_info()['brand_raw']}"
    packages = ("difrank", "jax", "optax", "rax", "rlax")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"Measured on {hardware}, with Python {platform.python_version()}, {versions}.\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a sample of rows, in about a minute")
    parser.add_argument("--only", nargs="+", choices=[*SUITES, "epoch"])
    parser.add_argument("--letor", type=Path, help="a training file, to time an epoch on")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args(argv)

    options.output.mkdir(parents=True, exist_ok=True)
    description = machine()
    suites = dict(SUITES)
    if options.letor:
        suites["epoch"] = lambda budget, _: epoch.run(budget, options.letor)
    elif "epoch" in (options.only or ()):
        parser.error("the epoch benchmark needs --letor FILE")
    for name in options.only or suites:
        report = f"{suites[name](Budget(options.quick), options.output)}\n{description}"
        (options.output / f"{name}.md").write_text(report, encoding="utf-8")
        print(f"## {name}\n\n{report}", flush=True)


if __name__ == "__main__":
    main()
