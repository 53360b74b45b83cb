"""The commands for a GPU work, at a small size, without one."""

import json

import jax
import numpy as np
import pytest

from benchmarks import hlo, small_runs
from benchmarks.__main__ import main
from benchmarks.harness import Options
from benchmarks.workloads import gpu


def test_the_gpu_benchmark_checks_then_races_and_writes_its_results(tmp_path):
    file = tmp_path / "results.json"
    assert main(["gpu", "--size", "1e-4", "--repeats", "1", "--json", str(file)]) == 0
    results = json.loads(file.read_text())["workloads"]
    assert list(results) == ["agreement", "14", "15", "17-gpt2"]
    assert all(row["error"] < 1e-4 and row["repeats"] for row in results["agreement"]["rows"])
    assert all(results[name]["rows"][1]["ratio"] > 0 for name in ("14", "15", "17-gpt2"))


def test_kernels_and_open_loops_are_counted_in_the_body_that_takes_the_gradient():
    program = hlo.Program("""
%inner (a: s32[]) -> s32[] {
  %x = s32[] fusion(%a), kind=kLoop, calls=%f
}
%taken (a: s32[]) -> s32[] {
  %x = f32[2]{0} fusion(%a), calls=%f, metadata={op_name="transpose(jvp(loss))"}
  %y = (f32[2]{0}, s32[]) custom-call(%x)
}
%passed (a: s32[]) -> s32[] {
  %x = s32[] copy(%a)
}
%step (a: s32[]) -> s32[] {
  %x = s32[] conditional(%a, %a, %a), branch_computations={%passed, %taken}
  %y = s32[] while(%x), condition=%c, body=%inner
  %z = s32[] sort(%y), to_apply=%less
}
ENTRY %main (a: s32[]) -> s32[] {
  %x = s32[] while(%a), condition=%c, body=%step, backend_config={"known_trip_count":{"n":"9"}}
}
""")
    assert (program.step().kernels, program.step().open_loops, len(program.loops)) == (3, 1, 2)
    assert program.waits() == 2


@pytest.mark.parametrize("drift", [0, 1e-6])
def test_the_check_of_a_card_uses_the_defaults_and_misses_a_run_that_does_not_repeat(
    monkeypatch, drift
):
    precisions = []

    def run():
        precisions.append(jax.default_matmul_precision.value)
        return np.array([1 + drift * len(precisions)])

    monkeypatch.setattr(small_runs, "RUNS", {"run": run})
    (row,) = gpu.agreement(Options())["rows"]
    assert row["missed"] == bool(drift) and precisions == [None] * 3
