import jax
import pytest

from jaxgd._core import launch
from jaxgd._core.launch import QUICK_TO_COMPILE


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
    return lambda fun: jax.jit(fun, compiler_options=dict(QUICK_TO_COMPILE))
