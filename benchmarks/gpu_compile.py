"""Workloads 19 and 20: what an H100 would run, beside hand-written programs. Fails on a miss.

Nothing runs on a GPU, so this shows kernels, waits, memory and compile time, and no speed.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import gpu_tables, h100, small_runs
from benchmarks import training_problems as problems
from benchmarks.by_hand import epoch_function, step_function
from benchmarks.harness import print_table
from benchmarks.transformer import Transformer
from jaxgd._core import hardware
from jaxgd._core.layout import Layout
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.table import table_of
from jaxgd._train.devices.placement import Placement
from jaxgd._train.devices.sharding import CallersView
from jaxgd._train.loss import Loss
from jaxgd._train.settings import Settings
from jaxgd._train.step import Start, TrainStep
from jaxgd._train.stepper import Stepper

RULE = optax.adam(1e-3)
COMPILE_RATIO, MEMORY_RATIO = 0.67, 1.15


def beside_a_scan(name, loss, x0, data, batch_size):
    def ours():
        jaxgd.train(loss, x0, data, RULE, batch_size=batch_size)

    inputs = (x0, jax.eval_shape(RULE.init, x0)), data, jax.random.key(0)
    scan = h100.compiled(epoch_function(loss, RULE, len(data[0]), batch_size), inputs)
    programs = h100.programs_of(ours, until=lambda x: x.name == "take_steps")
    step, theirs = programs[-1].program.step(), scan.program.step()
    seconds = sum(x.seconds for x in programs)
    met = step.kernels <= max(theirs.kernels + 2, 1.05 * theirs.kernels) and not step.open_loops
    return {
        "Adam on": name,
        "kernels a step": step.kernels,
        "the scan's": theirs.kernels,
        "open-ended loops in a step": step.open_loops,
        "seconds to compile": seconds,
        "the scan's seconds": scan.seconds,
        "ratio": scan.seconds / seconds,
        "target": COMPILE_RATIO,  # shown if missed, but a time on a busy machine fails nothing
        "missed": not met,
    }


def workload_19():
    model, logistic = Transformer(), problems.logistic_data(4096 * 40, 256)
    yield beside_a_scan("14: logistic", problems.logistic_loss, jnp.zeros(256), logistic, 4096)
    start, classes = problems.mlp_start([1024, 4096, 4096, 10]), problems.classes_data(2**15, 1024)
    yield beside_a_scan("15: MLP", problems.mlp_loss, start, classes, 1024)
    yield beside_a_scan("17: transformer", model.loss, model.start(), model.text(4096), 32)


def a_sweep():
    data, start = problems.classes_data(128 * 40 + 7, 784), problems.mlp_start([784, 32, 10])
    rates, options = (
        {"learning_rate": [1e-3, 1e-2]},
        {"data": data, "batch_size": 128, "steps": 200},
    )

    def sweep():
        jaxgd.sweep(problems.mlp_loss, start, optax.adam, rates, **options)

    step = h100.programs_of(sweep, until=lambda x: x.program.loops)[-1].program.step()
    kernels = {"kernels a step": step.kernels, "open-ended loops in a step": step.open_loops}
    yield {"Adam on": "a sweep of an MLP", **kernels, "missed": step.open_loops > 0}


def workload_20():
    """No machine here could hold this model, so the loop is made from its shapes alone."""
    model, mesh = (
        Transformer(8, 8192, 64, 256, 2**14, jnp.bfloat16),
        jax.sharding.Mesh(np.array(h100.cards()), ("rows",)),
    )
    placement, rows = Placement(h100.cards()[0], mesh, ("rows",), mesh), 16
    x0 = jax.tree.map(lambda x: _split(x, placement), model.shapes())
    text = _placed((rows, model.length + 1), np.int32, placement.sharding("rows"))

    def by_hand(carry, batch):
        carry, value = step_function(model.loss, RULE)(carry, batch)
        return jax.lax.with_sharding_constraint(
            carry, jax.tree.map(lambda x: x.sharding, state)
        ), value

    count = _placed((), np.int32, placement.sharding())
    state = x0, (optax.ScaleByAdamState(count, x0, x0), optax.EmptyState())
    theirs = h100.compiled(by_hand, (state, (text,)), donated=0)

    ours, _ = _split_loop(model, x0, text, placement, RULE)
    parameters = sum(x.size for x in jax.tree.leaves(x0))
    yield {
        "Adam on": f"{parameters / 1e9:.1f} billion parameters",
        "GB on each card": ours.memory / 1e9,
        "by hand": theirs.memory / 1e9,
        "ratio": ours.memory / theirs.memory,
        "the caller's x0, GB": 4 * parameters / mesh.size / 1e9,
        "missed": ours.memory > MEMORY_RATIO * theirs.memory,
    }


def _split_loop(model, x0, text, placement, rule):
    """The compiled loop of a split model, and the shapes and shardings of its rule's state."""
    rows = text.shape[0]
    leaves, structure = jax.tree.flatten(x0)
    layout = Layout(structure, tuple(leaves), (True,) * len(leaves), False, False)
    view = CallersView(placement, layout.leaves, (), None)
    step = TrainStep(loss=Loss(function=model.loss, layout=layout, view=view), rule=rule)
    schema, settings = table_of(model.text(rows), "data").schema, Settings(steps=1000)
    stepper = Stepper(step, schema, (text,), Start(x0, None, None), settings)
    carry = jax.tree.map(
        lambda x, to: _placed(x.shape, x.dtype, to), stepper.shapes.flat(), stepper.shardings
    )
    block = Block(
        Batches([_placed((1000, *text.shape), np.int32, placement.sharding(None, "rows"))]),
        0,
        1000,
        rows,
    )
    (ours,) = h100.programs_of(lambda: stepper.advance(carry, block, 0, 1000, 1), until=bool)
    return ours, carry.rule_state


def preconditioned_steps():
    """All that makes the host wait must lie in the one branch that refreshes the bases."""
    model = Transformer()
    mesh = jax.sharding.Mesh(np.array(h100.cards()), ("rows",))
    placement = Placement(h100.cards()[0], mesh, ("rows",), mesh)
    x0 = jax.tree.map(lambda x: _split(x, placement), model.shapes())
    text = _placed((16, model.length + 1), np.int32, placement.sharding("rows"))
    rules = {"kl_shampoo": jaxgd.rules.kl_shampoo(1000), "soap": jaxgd.rules.soap(1e-3)}
    for name, rule in rules.items():
        loop, state = _split_loop(model, x0, text, placement, rule)
        step = loop.program.step(branch=min)
        on_one_card = sum(np.prod(x.sharding.shard_shape(x.shape)) for x in state)
        share = float(on_one_card / sum(x.size for x in state))
        yield {
            "rule": name,
            "kernels between refreshes": step.kernels,
            "open-ended loops among them": step.open_loops,
            "solver calls among them": step.solvers,
            "branches": step.branches,
            "share of the state on a card": share,
            "seconds to compile": loop.seconds,
            "missed": step.open_loops or step.solvers or step.branches > 1 or share > 0.13,
        }


def _split(x, placement):
    longest = int(np.argmax(x.shape))
    return _placed(x.shape, x.dtype, placement.sharding(*[None] * longest, "rows"))


def _placed(shape, dtype, sharding):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def batch_methods():
    """A brief step must run in groups, with no wait for the host inside one."""
    data, wide = problems.logistic_data(2000, 8), problems.logistic_data(2000, 300)

    def call(data=data, **options):
        start = np.zeros(data[0].shape[1], np.float32)
        return lambda: jaxgd.minimize(problems.logistic_loss, start, args=(data,), **options)

    calls = {
        "BFGS": small_runs.RUNS["minimize"],
        "L-BFGS, tol=0": call(wide, tol=0),
        "FISTA": call(penalty=jaxgd.penalties.l1(0.01)),
        "constraints": call(constraints=jaxgd.Constraint(lambda p, _: p.sum(), 1, 1)),
        "Levenberg-Marquardt": small_runs.RUNS["least_squares"],
        "Adam": call(rule=RULE),
    }
    for name, run in calls.items():
        loop = h100.programs_of(run, until=lambda x: x.name == "_compiled_chunk")[-1]
        yield {
            "method": name,
            "kernels a turn": loop.program.step().kernels,
            "waits in a turn": loop.program.waits(),
            "seconds to compile the loop": loop.seconds,
            "missed": loop.program.waits() > 0,
        }


def other_runs():
    for name in ("minimize", "glm"):
        programs = h100.programs_of(small_runs.RUNS[name])
        yield {
            "call": name,
            "programs": len(programs),
            "seconds to compile": sum(x.seconds for x in programs),
            "open-ended loops": sum(x.program.open_loops for x in programs),
        }


def boosting_steps():
    """The host is asked once for each group of steps, by the one open-ended loop around it."""
    X, y = small_runs.X, small_runs.Y
    spline = {"learners": {"x0": jaxgd.boosting.spline()}}
    for family, response, options in (
        ("gaussian", y, spline),
        ("binomial", y, spline),
        ("multinomial", y + (X[:, 0] > 0), {}),
        ("cox", (X[:, 0], y), {}),
    ):
        fit = functools.partial(jaxgd.boosting.fit, X, response, family=family, **options)
        programs = h100.programs_of(fit, until=lambda x: x.name == "_steps")
        program = programs[-1].program
        step = program.group(hardware.ACCELERATOR.steps_in_group)
        waits = program.open_loops - bool(step) + program.conditionals
        yield {
            "family": family,
            "kernels a step": step and step.kernels,
            "waits for the host in a step": waits,
            "seconds to compile": sum(x.seconds for x in programs),
            "missed": waits > 0,
        }


def main():
    h100.compiled(lambda x: jnp.sin(x @ x).sum(), (jnp.ones((8, 8)),))  # loads the compiler
    parts = {
        "19: train, compiled for one H100": lambda: [*workload_19(), *a_sweep()],
        "20: train, compiled for eight H100s": workload_20,
        "Other steps: minimize and least_squares, compiled for one H100": batch_methods,
        "Other steps: rules.lazy, compiled for one H100": gpu_tables.lazy_steps,
        "Other steps: preconditioners, compiled for eight H100s": preconditioned_steps,
        "Other calls, compiled for one H100": other_runs,
        "Other calls: boosting, compiled for one H100": boosting_steps,
    }
    missed = False
    for title, rows in parts.items():
        if sys.argv[1:] and not title.startswith(tuple(sys.argv[1:])):
            continue
        print(f"\n{title}", flush=True)
        print_table(rows := list(rows()))
        missed |= any(row.get("missed") for row in rows)
    sys.exit(missed)


if __name__ == "__main__":
    main()
