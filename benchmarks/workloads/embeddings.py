"""Workload 32: a recommender with two long tables, under `rules.lazy`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import memory, table_problems
from benchmarks.harness import Peer, installed, race, table, timed, workload
from benchmarks.table_problems import rating_loss

ROWS, STEPS, BATCH = 10**6, 20_000, 512
RATES = {"adagrad": 0.5, "adam": 0.003}


def _rule(name):
    return getattr(optax, name)(RATES[name])


def _train(name, x0, data, **options):
    rule = jaxgd.rules.lazy(_rule(name))
    return jaxgd.train(rating_loss, x0, data, rule, batch_size=BATCH, **options)


def _steps(options):
    return max(2, options.scaled(STEPS))


def _race(name, options):
    """The peers read the ratings in order, while `train` shuffles them as it does by default."""
    x0, data = table_problems.start(ROWS), table_problems.ratings(_steps(options) * BATCH, ROWS)
    held_out = table_problems.ratings(2**16, ROWS, seed=1)
    before = rating_loss(x0, held_out)

    def agree(ours, theirs):
        return abs(ours - theirs) < 0.05 * (before - ours)

    def scored(run):
        def timed_then_scored():
            call = timed(lambda: jax.block_until_ready(run()))
            return type(call)(float(rating_loss(call.answer, held_out)), call.seconds)

        return timed_then_scored

    torch = scored(_torch_loop(name, x0, data)) if installed("torch") else None
    peers = [
        Peer("PyTorch, sparse embeddings", torch, 2),
        Peer("sparse scan by hand", scored(_sparse_scan(name, x0, data)), 0.5),
    ]
    return race(options, scored(lambda: _train(name, x0, data).params), peers, agree)


for _name in RATES:
    _title = f"train: two tables of 1,000,000 x 32, batch 512, lazy {_name}, 20,000 steps"
    workload(f"32-{_name}", _title)(functools.partial(_race, _name))


@workload("32-growth", "train: the time of a lazy step, and the peak memory, by a table's rows")
def growth(options):
    rows = []
    for name in RATES:
        short, long = _step_seconds(name, options)
        share = memory.in_fresh_process(_peak_memory, name, _steps(options))
        rows.append(
            {
                "rule": name,
                "ms a step, 10,000 rows": 1e3 * short,
                "1,000,000 rows": 1e3 * long,
                "peak memory over x0, parameters and state": share,
                "missed": long > 2 * short or share > 1.2,
            }
        )
    return table(rows, "A step's time is the whole call's, divided by its steps.")


def _step_seconds(name, options):
    def call(rows):
        x0, data = table_problems.start(rows), table_problems.ratings(_steps(options) * BATCH, rows)
        return lambda: _train(name, x0, data).params

    outcome = race(options, call(10**4), [Peer("long tables", call(ROWS))], lambda *_: True)
    return [row["seconds"] / _steps(options) for row in outcome["rows"]]


def _peak_memory(name, steps):
    """The memory that a run adds to its process, as a multiple of what it must hold."""
    data = table_problems.ratings(steps * BATCH, ROWS)
    _train(name, table_problems.start(ROWS), data, steps=2)  # to load the compiler
    idle = memory.footprint()[0]
    x0 = jax.block_until_ready(table_problems.start(ROWS))
    with memory.watching(every=0.02) as readings:
        result = jax.block_until_ready(_train(name, x0, data))
    needed = sum(x.nbytes for x in jax.tree.leaves((x0, x0, result.rule_state)))
    return (max(readings) - idle) / needed


def _sparse_scan(name, x0, data):
    """What an expert writes: the gradient in each distinct row, and the rule's formula on those."""
    rate = RATES[name]

    def adagrad(grad, t, squares):
        squares += grad**2
        return rate * grad * jax.lax.rsqrt(squares + 1e-7), [squares]

    def adam(grad, t, mean, squares):
        mean, squares = 0.9 * mean + 0.1 * grad, 0.999 * squares + 0.001 * grad**2
        size = jnp.sqrt(squares / (1 - 0.999**t)) + 1e-8
        return rate * mean / (1 - 0.9**t) / size, [mean, squares]

    formula, first = {"adagrad": (adagrad, [0.1]), "adam": (adam, [0.0, 0.0])}[name]

    def step(tables, inputs):
        t, users, items, y = inputs
        ids, places = {}, {}
        for key, x in (("users", users), ("items", items)):
            ids[key], places[key] = jnp.unique(x, return_inverse=True, size=BATCH, fill_value=ROWS)
        rows = {key: [x[ids[key]] for x in arrays] for key, arrays in tables.items()}
        params = {key: x[0] for key, x in rows.items()}
        grads = jax.grad(rating_loss)(params, (places["users"], places["items"], y))
        new = {}
        for key, arrays in tables.items():
            change, state = formula(grads[key], t, *rows[key][1:])
            pairs = zip(arrays, [params[key] - change, *state], strict=True)
            new[key] = [x.at[ids[key]].set(values, mode="drop") for x, values in pairs]
        return new, None

    @jax.jit
    def run(x0, batches):
        tables = {key: [x, *(jnp.full_like(x, value) for value in first)] for key, x in x0.items()}
        counts = jnp.arange(1, len(batches[0]) + 1.0)
        return {key: x[0] for key, x in jax.lax.scan(step, tables, (counts, *batches))[0].items()}

    return functools.partial(run, x0, [jnp.asarray(x).reshape(-1, BATCH) for x in data])


def _torch_loop(name, x0, data):
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    batches = [torch.from_numpy(x).to(device).reshape(-1, BATCH) for x in data]
    first = {key: torch.tensor(np.asarray(x), device=device) for key, x in x0.items()}

    def run():
        tables = {key: x.clone().requires_grad_() for key, x in first.items()}
        if name == "adam":
            optimiser = torch.optim.SparseAdam(tables.values(), RATES[name])
        else:
            optimiser = torch.optim.Adagrad(
                tables.values(), RATES[name], initial_accumulator_value=0.1
            )
        rows = functools.partial(torch.nn.functional.embedding, sparse=True)
        for users, items, y in zip(*batches, strict=True):
            optimiser.zero_grad()
            scores = (rows(users, tables["users"]) * rows(items, tables["items"])).sum(1)
            torch.nn.functional.mse_loss(scores, y).backward()
            optimiser.step()
        return {key: x.detach().cpu().numpy() for key, x in tables.items()}

    return run
