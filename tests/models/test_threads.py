"""BLAS gets only the cores that other processes leave."""

import types

import psutil
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

from jaxgd import glm
from jaxgd._models import threads
from jaxgd.families._softmax import Softmax
from tests.glm.problems import classes

LIBRARIES = ThreadpoolController().select(user_api="blas")
pytestmark = pytest.mark.skipif(not len(LIBRARIES), reason="this BLAS has no setting for threads")


def blas_threads():
    return max(library.num_threads for library in LIBRARIES.lib_controllers)


@pytest.fixture
def machine(monkeypatch):
    """Four cores, on a clock of their own. `run(load)` lets other processes use that many."""
    now = types.SimpleNamespace(time=0.0, others=0.0, own=0.0)

    def run(load, seconds=0.2):
        now.time += seconds
        now.others += load * seconds
        now.own += (4 - load) * seconds

    def cpu_times(percpu):
        ours = types.SimpleNamespace(user=(now.others + now.own) / 4, system=0.0)
        return [ours] * 4 + [types.SimpleNamespace(user=now.time, system=0.0)] * 4

    clock = types.SimpleNamespace(monotonic=lambda: now.time, process_time=lambda: now.own)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "_LIMIT", threads._ThreadLimit())
    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 1, 2, 3], raising=False)
    with threadpool_limits(3, "blas"):
        yield run
        assert blas_threads() == 3


def test_large_work_follows_the_load_up_to_the_callers_setting(machine):
    with threads.threads_for(1e12):
        assert blas_threads() == 3
        for load, expected in [(0.1, 3), (1, 3), (1.6, 2), (3.5, 1), (0, 3), (2, 2)]:
            machine(load)
            threads.yield_busy_cores()
            assert blas_threads() == expected
        with threads.threads_for(1e6):
            assert blas_threads() == 1
        assert blas_threads() == 2
    machine(3, seconds=60)
    with threads.threads_for(1e12):
        assert blas_threads() == 3


@pytest.mark.parametrize(("small_work", "load", "last"), [(2**20, 0, 1), (0, 0, 3), (0, 3, 1)])
def test_a_path_of_many_classes_has_threads_only_if_it_is_large_and_alone(
    machine, monkeypatch, small_work, load, last
):
    seen, gram = [], Softmax.gram

    def watched(*args):
        seen.append(blas_threads())
        machine(load)
        return gram(*args)

    monkeypatch.setattr(Softmax, "gram", watched)
    monkeypatch.setattr(threads, "SMALL_WORK", small_work)
    glm.path(*classes(rows=3000, count=10, columns=5), family="multinomial", penalties=3)
    assert len(seen) > 2 and set(seen[1:]) == {last}
