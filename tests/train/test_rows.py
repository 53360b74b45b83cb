"""`jaxgd.rows` reads a data set as `train` reads arrays."""

import threading

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._train.data import row_source
from tests.train.problems import assert_same_bits, batches_of, regression, squared_error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = regression()
PAIRS = list(zip(X, Y, strict=True))


def run(data, loss=squared_error, **options):
    options = {"batch_size": 10, "epochs": None if "steps" in options else 2} | options
    return jaxgd.train(loss, np.zeros(3), data, optax.sgd(0.05), **options)


class Counting:
    def __init__(self, rows=PAIRS):
        self.rows, self.calls = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        self.calls.append(number)
        return self.rows[number]() if callable(self.rows[number]) else self.rows[number]


class Batched(Counting):
    def __getitems__(self, numbers):
        self.calls.append(numbers)
        return [self.rows[n]() if callable(self.rows[n]) else self.rows[n] for n in numbers]


class Collating(Counting):
    def __getitems__(self, numbers):
        self.calls.append(numbers)
        return [X[numbers], Y[numbers]]


class Mixing(Counting):
    def __getitems__(self, numbers):
        self.calls.append(numbers)
        return X[numbers], Y[numbers[::-1]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed": 7, "drop_last": True},
        {"sampling": "replace"},
        {"sampling": "blocks", "microbatch": 4},
        {"sampling": "sequential", "steps": 15},
    ],
    ids=str,
)
def test_rows_give_the_run_of_arrays(options):
    found = run(jaxgd.rows(PAIRS), validation=jaxgd.rows(PAIRS[:23]), **options)
    expected = run((X, Y), validation=(X[:23], Y[:23]), **options)
    assert found.steps == expected.steps
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12), found.params, expected.params)
    assert_allclose(found.history.value, expected.history.value, rtol=1e-12)
    assert_allclose(found.history.validation, expected.history.validation, rtol=1e-12)


def test_a_tiny_last_batch_is_evened_out_for_a_model_state():
    def loss(w, batch, state):
        return squared_error(w, batch), 0.9 * state + batch[1].mean()

    found, expected = (
        run(x, loss, state=0.0) for x in (jaxgd.rows(PAIRS[:101]), (X[:101], Y[:101]))
    )
    assert found.state == pytest.approx(expected.state, rel=1e-12)


def test_lists_of_numbers_are_arrays_and_other_lists_are_trees():
    rows = [{"x": [x.tolist()], "pair": [float(y), np.ones(2)]} for x, y in PAIRS]
    found = run(jaxgd.rows(rows), lambda w, b: squared_error(w, (b["x"][:, 0], b["pair"][0])))
    assert_allclose(found.params, run((X, Y)).params, rtol=1e-12)


def test_each_batch_is_read_once_and_in_one_call_where_that_can_be():
    expected = [rows.tolist() for rows in batches_of(103, 10, 13)]
    one_by_one, batched, collating, mixing = sets = Counting(), Batched(), Collating(), Mixing()
    ends = [run(jaxgd.rows(x), steps=13).params for x in sets]
    assert one_by_one.calls[1:] == [number for rows in expected for number in rows]
    assert batched.calls[1:] == expected
    # A batch that comes stacked is compared with its rows once, and is given up if it differs.
    assert collating.calls[1:] == [expected[0], *expected[0], *expected[1:]]
    assert mixing.calls[1:] == [expected[0], *one_by_one.calls[1:]]
    assert_same_bits(ends[1:], [ends[0]] * 3)


def test_rows_are_read_ahead_of_the_steps():
    was_read = threading.Event()
    rows = [*PAIRS[:25], lambda: was_read.set() or PAIRS[25], *PAIRS[26:]]

    def wait_after_first_step(result):
        assert result.steps > 1 or was_read.wait(60)

    options = {"sampling": "sequential", "record_every": 1, "callback": wait_after_first_step}
    assert run(jaxgd.rows(Counting(rows)), **options).steps == 22


def test_rows_and_arrays_share_a_checkpoint_and_other_rows_are_refused(tmp_path):
    run((X, Y), checkpoint=tmp_path, steps=7)
    run(jaxgd.rows(PAIRS), checkpoint=tmp_path, steps=15)
    assert_same_bits(run(jaxgd.rows(PAIRS), checkpoint=tmp_path).params, run((X, Y)).params)
    with pytest.raises(ValueError, match=r"the data has other values, in data\[1\]"):
        run(jaxgd.rows([*PAIRS[:57], (X[57], 0.0), *PAIRS[58:]]), checkpoint=tmp_path)


def test_rows_that_are_random_or_many_are_warned_of(tmp_path, monkeypatch):
    def augmented(y=Y):
        np.random.seed(0)
        return jaxgd.rows(
            Counting([lambda i=i: (X[i] + np.random.rand(), y[i]) for i in range(103)])
        )

    monkeypatch.setattr(row_source, "COMPARED_ROWS", 20)
    first = run(augmented(), checkpoint=tmp_path, steps=7)
    assert_same_bits(first.params, run(augmented(), steps=7).params)
    with pytest.warns(
        RuntimeWarning, match=r"data\[0\], which is random; more than 20 rows of data"
    ):
        run(augmented(), checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"the data has other values, in data\[1\]"):
        run(augmented(-Y), checkpoint=tmp_path)


@pytest.mark.parametrize("kind", [Counting, Batched])
@pytest.mark.parametrize(
    "row, error, message",
    [
        (lambda: open("no such image"), FileNotFoundError, "reading row 57 of data"),  # noqa: SIM115
        (lambda: next(iter(())), RuntimeError, "row 57 of data raised StopIteration"),
        ((X[0, :2], 1.0), ValueError, r"data\[0\] has shape \(2,\) in row 57, but \(3,\) in row 0"),
        ((X[0], np.nan), ValueError, r"data\[1\] has a missing value \(NaN\) in row 57"),
        ((X[0], None), ValueError, "row 57 of data has the structure"),
        ((X[0], "cat"), TypeError, r"data\[1\] must hold numbers, but row 57 has 'cat'"),
        (([[1.0], [2.0, 3.0]], 1.0), ValueError, r"data\[0\] is not an array in row 57"),
    ],
)
def test_a_bad_row_is_named_and_the_work_is_kept(kind, row, error, message):
    with pytest.raises(error, match=message) as caught:
        run(jaxgd.rows(kind([*PAIRS[:57], row, *PAIRS[58:]])), sampling="sequential")
    assert 1 <= caught.value.result.steps <= 5


def test_a_fraction_is_not_cut_to_the_integer_of_the_first_row():
    with pytest.raises(TypeError, match="dtype float64 in row 1, which does not fit the int64"):
        run(jaxgd.rows([(X[0], 1), *PAIRS[1:]]), sampling="sequential")


@pytest.mark.parametrize(
    "dataset, message",
    [
        (iter(PAIRS), "must have __len__ and __getitem__"),
        ({"train": PAIRS}, r"has the keys \['train'\]"),
        ([], "data is empty"),
        (range(2**40), "leave that to epochs"),
    ],
)
def test_what_is_no_data_set_is_refused(dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(jaxgd.rows(dataset))


def test_rows_need_the_host():
    with pytest.raises(ValueError, match=r"jaxgd\.rows as data needs the host"):
        jax.jit(lambda: run(jaxgd.rows(PAIRS)).params)()


def test_loaders_and_data_sets_run_under_the_callers_mesh():
    class Placing:
        def __iter__(self):
            for first in range(0, 100, 10):
                batch = X[first : first + 10], Y[first : first + 10]
                yield jax.device_put(batch, jax.P("data"))

    def placed(number):
        return lambda: jax.device_put(PAIRS[number], jax.P())

    options = {"sampling": "sequential", "steps": 10}
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        streamed = run(Placing(), validation=Placing(), **options)
        by_rows = run(jaxgd.rows(Counting(list(map(placed, range(100))))), **options)
    expected = run((X, Y), **options).params
    assert_allclose([streamed.params, by_rows.params], [expected] * 2, rtol=1e-12)
    assert streamed.value == pytest.approx(np.mean((X[:100] @ expected - Y[:100]) ** 2) / 2)


@pytest.mark.parametrize("length", [5, 16])
def test_rows_that_would_pass_for_batches_are_refused(length):
    def fit(data, **options):
        return jaxgd.train(lambda p, x: (p - x.mean()) ** 2, 0.0, data, optax.sgd(0.1), **options)

    tokens = Counting(np.ones((24, length), int))
    with pytest.raises(
        ValueError, match=rf"batch_size=8 has no effect.*{length} rows.*jaxgd\.rows"
    ):
        fit(tokens, batch_size=8)
    assert fit(jaxgd.rows(tokens), batch_size=8).steps == 3
    # It may describe the batches, or cut the validation data.
    assert fit(tokens, batch_size=length).steps == 24
    assert fit(tokens, batch_size=8, validation=np.ones(16)).steps == 24
