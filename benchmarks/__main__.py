"""Run workloads on JAX's default device, print the ratios and write them as JSON."""

import argparse
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax

import jaxgd
from benchmarks import workloads
from benchmarks.harness import WORKLOADS, Options, print_table, table

PACKAGES = {"jax", "optax", "numpy", "scipy", "scikit-learn", "optimistix", "jaxopt", "glum"}
PACKAGES |= {"numba", "torch"}
ON_A_GPU = ["agreement", "14", "15", "17-gpt2"]
ONLY_AT_FULL_SIZE_ON_A_GPU = ["32-adagrad", "32-adam", "31"]  # these have no small form
GPU_SECONDS = 300  # after which no workload starts, since time on a card is short


def main(arguments: list[str] | None = None) -> int:
    for module in pkgutil.iter_modules(workloads.__path__):
        importlib.import_module(f"{workloads.__name__}.{module.name}")
    names = sorted(WORKLOADS, key=lambda name: (not name[0].isdigit(), _number(name), name))
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:19}{WORKLOADS[name].title}" for name in names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "workloads", nargs="*", help="names from the list below, or 'all', or 'gpu'"
    )
    parser.add_argument("--repeats", type=int)
    parser.add_argument(
        "--size", type=float, help="share of the full size, or of the CUTEst problems"
    )
    parser.add_argument("--nist", type=Path, help="folder of NIST's linear/ and nonlinear/ files")
    parser.add_argument("--only", help="for 'calls': a regular expression that picks cases by name")
    parser.add_argument("--json", type=Path, default=Path("output/benchmarks.json"))
    given = parser.parse_args(arguments)
    chosen = given.workloads or [name for name in names if WORKLOADS[name].by_default]
    if chosen == ["all"]:
        chosen = names
    repeats, deadline = given.repeats or Options.repeats, float("inf")
    if chosen == ["gpu"]:
        chosen, repeats, deadline = ON_A_GPU, given.repeats or 3, time.monotonic() + GPU_SECONDS
        if jax.default_backend() != "cpu" and not given.size:
            chosen = chosen + ONLY_AT_FULL_SIZE_ON_A_GPU
    if unknown := [name for name in chosen if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(names)}")

    report: dict[str, Any] = {**_machine(), "workloads": {}}
    print(f"{report['device']}; {report['cpu']}, {report['cores']} cores; JAX {jax.__version__}")
    given.json.parent.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in chosen:
        print(f"\n{name}: {WORKLOADS[name].title}", flush=True)
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("no time is left to start this workload")
            outcome = WORKLOADS[name].run(Options(repeats, given.size, given.nist, given.only))
        except Exception as error:  # the rest are still worth their time
            traceback.print_exc()
            outcome = table([], f"FAILED: {error!r}") | {"failed": True}
        failed = failed or outcome.get("failed", False)
        print_table(outcome["rows"])
        for note in outcome["notes"]:
            print(f"  {note}")
        report["workloads"][name] = {"title": WORKLOADS[name].title, **outcome}
        given.json.write_text(json.dumps(report, indent=2, default=float))
    print(f"\nWritten to {given.json}")
    return int(failed)


def _number(name: str) -> int:
    head = name.split("-")[0]
    return int(head) if head.isdigit() else 0


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in PACKAGES}
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version(), "jaxgd": jaxgd.__version__, **versions},
    }


if __name__ == "__main__":
    sys.exit(main())
