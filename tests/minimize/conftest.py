import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd._core import hardware
from jaxgd._core.status import Cause
from jaxgd._jax import launch
from jaxgd._jax.xla_options import QUICK_TO_COMPILE
from jaxgd._minimize.solver import Solver


@pytest.fixture
def unoptimised(monkeypatch):
    """Compile small problems without LLVM's optimisations, which take longer than their steps."""
    compiled = launch._compiled

    def quickly(fun, args, static, donate, cpu_options, ahead):
        if not cpu_options and sum(x.size for x in jax.tree.leaves(args)) < 10_000:
            cpu_options = QUICK_TO_COMPILE
        return compiled(fun, args, static, donate, cpu_options, ahead)

    monkeypatch.setattr(launch, "_compiled", quickly)


@pytest.fixture
def jit():
    """`jax.jit`, likewise."""
    options = dict(QUICK_TO_COMPILE) if jax.default_backend() == "cpu" else None
    return lambda fun: jax.jit(fun, compiler_options=options)


@pytest.fixture
def quick_test_only(monkeypatch):
    """For tests of derivatives alone: leave out the close look, which is half of a program."""

    def accept(_, carry):
        return carry._replace(iterate=carry.iterate._replace(cause=jnp.int32(Cause.OPTIMAL)))

    monkeypatch.setattr(Solver, "look_closely", accept)


@pytest.fixture
def in_groups(monkeypatch):
    """`in_groups(run, records)` checks that steps in groups take the path of single steps.

    Only the first records are compared, since rounding decides the last trials of a run. It gives
    the grouped result, and the evaluations between those records.
    """
    loops = []

    class Watched(hardware.Hardware):
        """Equal to no other hardware, so that no earlier test has compiled its loop."""

        def loop_in_groups(self, condition, body, carry):
            loops.append(jax.make_jaxpr(body)(carry))
            return super().loop_in_groups(condition, body, carry)

    def compare(run, records):
        ungrouped = dataclasses.replace(hardware.computing_on(()), steps_in_group=1)
        monkeypatch.setattr(hardware, "computing_on", lambda _: ungrouped)
        single = run()
        accelerator = Watched(**dataclasses.asdict(hardware.ACCELERATOR))
        monkeypatch.setattr(hardware, "computing_on", lambda _: accelerator)
        grouped = run()
        assert loops and not any(re.search(r"\b(while|cond)\[", str(x)) for x in loops)
        assert grouped.status == single.status
        assert_allclose(grouped.value, single.value, 1e-6, 1e-12)
        ours, theirs = (jax.tree.map(lambda x: x[:records], x.history) for x in (grouped, single))
        assert_array_equal([ours.step, ours.evaluations], [theirs.step, theirs.evaluations])
        assert_allclose(ours.value, theirs.value, 1e-6)
        return grouped, np.diff(ours.evaluations)

    return compare
