"""Studies and benchmarks, beside optax scans under `vmap`."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import by_hand
from benchmarks.calls import train
from benchmarks.calls.case import Case, Contest, close
from benchmarks.harness import Peer
from jaxgd import problems

STEPS = 300
RULES = {"sgd": optax.sgd, "adam": optax.adam}


def _rates(count):
    return np.geomspace(1e-3, 0.1, count)


def _by_hand(make_rules, rates, x0, rows):
    """The lowest final loss of any rule at any rate. Like a study, it keeps every run's curve."""

    def run(make_rule, rate, x0, rows):
        rule = make_rule(rate)
        epoch = by_hand.epoch_function(train.loss, rule, len(rows[0]), train.BATCH)
        (params, _), curve = epoch((x0, rule.init(x0)), rows, jax.random.key(0))
        return train.loss(params, rows), curve

    mapped = [jax.jit(jax.vmap(partial(run, x), (0, None, None))) for x in make_rules]
    return Peer("optax vmap", lambda: min(np.nanmin(f(rates, x0, rows)[0]) for f in mapped))


def _same_best(study, theirs):
    return close(study.best.value, theirs, 0.05)


def swept(count):
    (x0, rows), rates = train.network(STEPS), _rates(count)
    given = {"data": rows, "batch_size": train.BATCH, "epochs": 1}
    ours = partial(jaxgd.sweep, train.loss, x0, optax.adam, {"learning_rate": list(rates)}, **given)
    return Contest(ours, _by_hand([optax.adam], rates, x0, rows), _same_best)


def compared(count):
    (x0, rows), rates = train.network(STEPS), _rates(count)
    rules = {name: (rule, {"learning_rate": list(rates)}) for name, rule in RULES.items()}
    ours = partial(
        jaxgd.compare, train.loss, x0, rules, data=rows, batch_size=train.BATCH, epochs=1
    )
    return Contest(ours, _by_hand(RULES.values(), rates, x0, rows), _same_best)


def _bowl(x):
    return jnp.sum(np.geomspace(0.1, 1, 10) * x**2)


def _benchmark(count):
    start = partial(jax.random.normal, shape=(10,))
    problem = problems.Problem(_bowl, start, budget=STEPS, target=1e-3)
    rules = {name: (rule, {"learning_rate": list(_rates(count))}) for name, rule in RULES.items()}
    return jaxgd.benchmark(rules, [problem], trials=count)


report = cache(_benchmark)


def study(count):
    (only,) = report(count).studies.values()
    return only


def tables(make, count):
    made = make(count)
    return Contest(lambda: (made.summary(), made.table(), str(made)))


def repeated(call, count):
    """A call that has no size of its own."""
    return Contest(lambda: [call() for _ in range(count)])


CASES = [
    Case("sweep", 4, "settings", swept),
    Case("compare", 4, "settings", compared),
    Case("benchmark problems.Problem", 20, "settings", lambda n: Contest(partial(_benchmark, n))),
    Case("Study.summary Study.table", 20, "settings", partial(tables, study)),
    Case("Report.summary Report.table", 20, "settings", partial(tables, report)),
    Case("problems.suite", 1, "calls", partial(repeated, problems.suite)),
    Case(
        "problems.realistic", 1, "calls", partial(repeated, partial(problems.realistic, "terrain"))
    ),
    Case("problems.baselines", 1, "calls", partial(repeated, problems.baselines)),
]
