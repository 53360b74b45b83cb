"""Input that would change on its way to the device: masked arrays, and data rounded beyond use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax import lax

import jaxgd
from jaxgd._core import rounding

RNG = np.random.default_rng(0)
TIMES = 1.7e9 + np.arange(4.0)
RATES = {"learning_rate": [1]}
LOST = "would lose most of that spread"


def line(p, x, y):
    return jnp.mean((p[0] + p[1] * x - y) ** 2)


def start(fun, x0=None, **options):
    x0 = jnp.zeros(2) if x0 is None else x0
    return jaxgd.minimize(fun, x0, optax.sgd(0.1), tol=0, max_steps=0, **options)


def masked(code=-9999):
    y = 1 + 2 * np.arange(10)
    return np.ma.masked_equal(np.where(np.arange(10) == 3, code, y), code)


@pytest.mark.parametrize("x0", [np.zeros(2), jnp.zeros(2)])
@pytest.mark.parametrize("y", [masked(), masked(1e20), masked().astype(np.float32)])
def test_masked_args_are_refused(y, x0):
    with pytest.raises(ValueError, match=r"args\[1\] has 1 missing \(masked\)"):
        jaxgd.minimize(line, x0, args=(np.arange(10), y))


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda y: start(lambda p, d: p[0], args=({"y": y},)), r"args\[0\]\['y'\]"),
        (lambda y: start(lambda p, d: p[0], args=(y[3],)), r"args\[0\]"),
        (lambda y: jax.jit(lambda p: start(line, p, args=(y, y)))(jnp.zeros(2)), r"args\[0\]"),
        (lambda y: jaxgd.train(line, 0.0, np.ones(2), optax.sgd(1), args=(y,)), r"args\[0\]"),
        (lambda y: jaxgd.train(line, 0.0, np.ones(2), optax.sgd(1), state=y), "state"),
        (lambda y: jaxgd.sweep(line, 0.0, optax.sgd, RATES, steps=1, args=(y, y)), "args"),
        (lambda y: start(jnp.sum, y), "x0"),
        (lambda y: start(lambda p: line(p, 1, y)), ""),
    ],
)
def test_a_mask_is_refused_wherever_it_comes(call, name):
    with pytest.raises(ValueError, match=name + ".*masked"):
        call(masked(-9999.0))


def test_a_mask_that_hides_nothing_is_accepted():
    y = np.ma.masked_equal([1.0, 3], -9999)
    assert start(line, args=(np.arange(2.0), y)).value == 5


def with_gaps(x):
    return np.concatenate([x, [np.nan, np.inf, -np.inf]])


ROUNDED = {
    "seconds": TIMES,
    "two": TIMES[:2],
    "a minute": 1.7e9 + 60 * RNG.random(5000),
    "milliseconds": 1.7e12 + np.arange(1000.0),
    "fractions": 1.7e9 + np.arange(4) / 1000,
    "negative": -3e8 - np.arange(9.0),
    "near one": 1 + 1e-9 * np.arange(4),
    "wavelengths": 5e-7 + 1e-15 * np.arange(9),
    "underflow": 1e-45 * RNG.random(50),
    "repeated": np.tile(TIMES, 2**14),
    "with gaps": with_gaps(TIMES),
    "a column": np.column_stack([np.ones(4), TIMES, RNG.normal(size=4)]),
    "a column of many": np.column_stack([RNG.normal(size=(4, 50)), TIMES]),
    "a row": np.stack([TIMES, RNG.normal(size=4)]),
    "three axes": np.stack([TIMES, np.arange(4)], axis=1)[:, None],
    "complex": 1j * TIMES,
    "big-endian": TIMES.astype(">f8"),
    "a series": pd.Series(TIMES),
}


@pytest.mark.parametrize("x", ROUNDED.values(), ids=ROUNDED)
def test_args_that_lose_their_spread_are_refused(x):
    with pytest.raises(ValueError, match=r"args\[0\] runs only from .*" + LOST):
        start(lambda p, x: p[0], args=(x,))


def test_the_error_names_the_column_and_its_range():
    with pytest.raises(ValueError, match=r"^column 1 of args\[0\] .* 1700000000.0 to 1700000003.0"):
        start(lambda p, x: p[0], args=(ROUNDED["a column"],))


def peak(x):
    return np.exp(-(x**2))


def probabilities(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


GRID = np.linspace(-8, 8, 200)
ORDINARY = {
    "an hour": 1.7e9 + 3600 * RNG.random(100),
    "years": RNG.uniform(1990, 2020, (100, 1)) ** np.arange(4),
    "constants": np.full((9, 3), [0, 0.1, 1.7e9 + 1]),
    "exact": 2.0**24 + np.array([0, 2, 2]),
    "sums of shares": probabilities(RNG.normal(size=(500, 7))).sum(axis=1),
    "steps of a grid": np.diff(np.linspace(0, 1, 10**6)),
    "steps of a long grid": np.diff(np.linspace(0, 1000, 10**5)),
    "soft labels": probabilities(20 * np.eye(3)[[0, 0, 1]] + RNG.normal(size=(3, 3))),
    "a narrow peak": 100 + 1e-6 * RNG.random(10**5) + peak(np.arange(10**5) - 777),
    "an image": 100 + 50 * np.outer(peak(GRID), peak(GRID)),
    "a kernel": peak(3 * (GRID[:, None] - GRID[:20])),
    "two rows that meet": np.stack([GRID, GRID + peak(GRID)]),
    "missing": np.full(5, np.nan),
    "float32": TIMES.astype(np.float32),
    "empty": np.zeros((0, 3)),
}


@pytest.mark.parametrize("x", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_data_is_accepted(x):
    assert start(lambda p, x: p[0] + 1, args=(x,)).value == 1


def test_random_tables_are_refused_just_when_most_of_a_spread_is_lost():
    rng = np.random.default_rng(1)
    for _ in range(300):
        offset = rng.choice([-1, 1]) * 10 ** rng.uniform(2, 14)
        table = rng.normal(size=(int(10 ** rng.uniform(1.3, 3.5)), rng.integers(1, 5)))
        table[:, -1] = offset * (1 + 10 ** rng.uniform(-9, -5) * rng.random(len(table)))
        column = table[:, -1]
        share = np.std(column.astype(np.float32) - column) / np.std(column)
        if share > 0.6:
            with pytest.raises(ValueError, match=LOST):
                rounding.check_spread("x", table)
        elif share < 0.2:
            rounding.check_spread("x", table)


def test_a_large_ordinary_array_is_only_sampled():
    columns = np.lib.stride_tricks.as_strided(RNG.normal(size=2**21), (2**20, 2**14), (8, 8))
    assert columns.nbytes > 10**11  # reading it all would take minutes
    rounding.check_spread("x", columns)


def test_a_64_bit_run_keeps_every_digit():
    result = start(lambda p, x: p[0] + jnp.sum(x - 1.7e9), np.zeros(2), args=(TIMES,))
    assert result.value == 6


def in_scan(p, x):
    return lax.scan(lambda total, t: (total + p[0] * t, None), p[1], jnp.asarray(x))[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda p, x: jnp.sum(p[0] * x),
        lambda p, x: jnp.sum(p * x[:, None]),
        lambda p, x: p[0] * jnp.sum(jnp.asarray(x) - 1.7e9),
        lambda p, x: jnp.sum(np.column_stack([np.ones(4), x]) @ p),
        lambda p, x: jax.jit(lambda p: jnp.sum(p[0] * x))(p),
        in_scan,
    ],
)
def test_a_captured_array_that_loses_its_spread_is_refused(use):
    for x in (TIMES, 4e7 + np.arange(4) / 2):
        with pytest.raises(ValueError, match="function captures runs only from"):
            start(lambda p, x=x: use(p, x))
    with pytest.raises(ValueError, match=LOST):
        jaxgd.train(lambda p, _: use(p, TIMES), jnp.zeros(2), np.ones(2), optax.sgd(1))
    with pytest.raises(ValueError, match=LOST):
        jax.vmap(lambda p: start(lambda p: use(p, TIMES), p).value)(jnp.zeros((3, 2)))


@pytest.mark.parametrize(
    "values, total",
    [
        (lambda: TIMES - 1.7e9, 6),
        (lambda: jnp.asarray(np.full(4, 1.7e9)), 6.8e9),
        (lambda: TIMES.astype(np.float32), 6.8e9),
    ],
)
def test_a_captured_array_may_be_centred_level_or_rounded_on_purpose(values, total):
    assert start(lambda p: p[0] + jnp.sum(values())).value == total


def test_a_function_that_insists_on_float32_may_capture_a_level_array():
    def fun(p):
        assert p.dtype == jnp.float32
        return p[0] + jnp.sum(np.full(4, 500.0))

    assert start(fun).value == 2000


def stream(values, size):
    columns = rounding.StreamedColumns("x")
    for at in range(0, len(values), size):
        columns.add(values[at : at + size])
    columns.close()


@pytest.mark.parametrize("size", [1, 32, 5000])
def test_a_stream_is_judged_by_many_batches_together(size):
    stream(1.7e9 + np.arange(5000) / 5, size)  # in order: the first thousand alone would be lost
    with pytest.raises(ValueError, match="1700000000.0 to 1700000049.99"):
        stream(1.7e9 + np.arange(5000) / 100, size)


def test_an_endless_stream_is_refused_early():
    columns = rounding.StreamedColumns("x")
    with pytest.raises(ValueError, match="column 1 of x"):
        for _ in range(100):
            columns.add(np.tile(ROUNDED["a column"], (250, 1)))


def train(data, **options):
    def loss(p, batch):
        return jnp.mean((p * batch["y"]) ** 2)

    return jaxgd.train(loss, jnp.ones(()), data, optax.sgd(0.1), **options)


def table(times):
    return {"x": np.column_stack([np.ones(len(times)), times]), "y": np.ones(len(times))}


def batches(times, size):
    return (table(times[at : at + size]) for at in range(0, len(times), size))


class Loader:
    def __init__(self, times, size):
        self.times, self.size = times, size

    def __iter__(self):
        return batches(self.times, self.size)


@pytest.mark.parametrize("times", [TIMES, 1.7e12 + np.arange(512.0)])
@pytest.mark.parametrize(
    "call, name",
    [
        (lambda t: train(table(t)), "data"),
        (lambda t: train(table(t - t[0]), validation=table(t)), "validation"),
        (lambda t: train(batches(t, 1)), "data"),
        (lambda t: train(Loader(t, 4), steps=2), "data"),
        (lambda t: train(table(t - t[0]), validation=Loader(t, 4)), "validation"),
        (lambda t: jax.jit(lambda: train(table(t)).params)(), "data"),
        (
            lambda t: jaxgd.sweep(line, jnp.ones(()), optax.sgd, RATES, steps=1, data=table(t)),
            "data",
        ),
    ],
)
def test_data_that_loses_its_spread_is_refused(call, name, times):
    with pytest.raises(ValueError, match=rf"column 1 of {name}\['x'\] runs only from .*{LOST}"):
        call(times)


def test_a_file_that_is_checked_as_it_is_read_is_refused_too(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxgd._train.data.arrays.CHECKED_FIRST_BYTES", 0)
    np.save(tmp_path / "times.npy", TIMES)
    with pytest.raises(ValueError, match=LOST):
        train({"x": np.load(tmp_path / "times.npy", mmap_mode="r"), "y": np.ones(4)})


@pytest.mark.parametrize("form", [table, lambda times: batches(times, 4)])
def test_an_hour_in_order_trains(form):
    result = train(form(1.7e9 + np.arange(3600.0)), batch_size=4, sampling="sequential")
    assert result.steps == 900 and abs(result.params) < 1e-30


def test_a_masked_batch_is_refused():
    with pytest.raises(ValueError, match=r"data\[batch 1\]\['y'\] has 1 missing \(masked\)"):
        train(iter([{"y": np.ones(10)}, {"y": masked(-9999.0)}]))
