import types

import optax
import pytest

import jaxgd
from jaxgd._core import memory

HOST, GB = 64 * 10**9, 10**9
V1 = "memory.limit_in_bytes"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=HOST))
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, HOST),
        ({"cgroup": "0::/", "memory.max": 2 * GB}, 2 * GB),
        ({"cgroup": "0::/", "memory.max": "max"}, HOST),
        ({"cgroup": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": 3 * GB}, 3 * GB),
        ({"cgroup": "0::/a/b:c", "a/b:c/memory.max": GB, "a/memory.max": 3 * GB}, GB),
        ({"cgroup": "0::/a", "other/memory.max": GB}, HOST),
        ({"cgroup": "5:cpu:/x\n4:memory:/job\n0::/", f"memory/job/{V1}": 4 * GB}, 4 * GB),
        ({"cgroup": "4:memory:/docker/1f3a", f"memory/{V1}": 5 * GB}, 5 * GB),
        ({"cgroup": "4:memory:/", f"memory/{V1}": 2**63 - 4096}, HOST),
    ],
)
def test_the_lowest_limit_counts(machine, files, expected):
    machine(files)
    assert memory.host_bytes() == expected


def test_a_history_that_would_fit_the_host_but_not_the_container_is_refused(machine):
    machine({"cgroup": "0::/", "memory.max": 2 * GB})
    with pytest.raises(ValueError, match=r"3\.2 GB, and this process may use 2\.0 GB"):
        jaxgd.minimize(lambda p: p**2, 1.0, optax.sgd(0.1), max_steps=10**8, record_every=1)
