"""Run workloads on JAX's default device, print the ratios and write them as JSON."""

import argparse
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
from pathlib import Path
from typing import Any

import jax

import jaxgd
from benchmarks import workloads
from benchmarks.harness import WORKLOADS, Options

PACKAGES = {"jax", "optax", "numpy", "scipy", "scikit-learn", "optimistix", "jaxopt", "glum"}
PACKAGES |= {"numba", "torch"}


def main() -> None:
    for module in pkgutil.iter_modules(workloads.__path__):
        importlib.import_module(f"{workloads.__name__}.{module.name}")
    names = sorted(WORKLOADS, key=lambda name: (not name[0].isdigit(), _number(name), name))
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:14}{WORKLOADS[name].title}" for name in names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", help="names from the list below, or 'all'")
    parser.add_argument("--repeats", type=int, default=Options.repeats)
    parser.add_argument(
        "--size", type=float, help="share of the full size, or of the CUTEst problems"
    )
    parser.add_argument("--nist", type=Path, help="folder of NIST's linear/ and nonlinear/ files")
    parser.add_argument("--json", type=Path, default=Path("output/benchmarks.json"))
    given = parser.parse_args()
    chosen = given.workloads or [name for name in names if WORKLOADS[name].by_default]
    if chosen == ["all"]:
        chosen = names
    if unknown := [name for name in chosen if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(names)}")

    report: dict[str, Any] = {**_machine(), "workloads": {}}
    print(f"{report['device']}; {report['cpu']}, {report['cores']} cores; JAX {jax.__version__}")
    given.json.parent.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        print(f"\n{name}: {WORKLOADS[name].title}", flush=True)
        outcome = WORKLOADS[name].run(Options(given.repeats, given.size, given.nist))
        _print_table(outcome["rows"])
        for note in outcome["notes"]:
            print(f"  {note}")
        report["workloads"][name] = {"title": WORKLOADS[name].title, **outcome}
        given.json.write_text(json.dumps(report, indent=2, default=float))
    print(f"\nWritten to {given.json}")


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


def _print_table(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line, row in zip(lines, [{}, *rows], strict=True):
        missed = row.get("target") is not None and row.get("ratio", float("inf")) < row["target"]
        text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"  {text}{'  MISSED' if missed else ''}".rstrip())


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    main()
