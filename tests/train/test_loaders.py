"""A loader with `get_state` and `set_state` resumes from its state, and reads one batch again."""

import jax
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd._train.data import loader_state
from tests.train.problems import assert_same_bits, regression, squared_error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = regression(43)


class Iterator:
    """Endless, and with no fixed seed."""

    def __init__(self, seed, read):
        self.rng, self.read = np.random.default_rng(seed), read

    def __iter__(self):
        return self

    def __next__(self):
        rows = self.rng.choice(43, 10)
        self.read.append(rows)
        return X[rows], Y[rows]

    def get_state(self):
        return self.rng.bit_generator.state

    def set_state(self, state):
        self.rng.bit_generator.state = state


class Epochs:
    """It has the state itself, and shuffles for each pass."""

    def __init__(self, seed, read):
        self.state, self.read = {"seed": seed, "next": 0}, read

    def __iter__(self):
        order = np.random.default_rng(self.state["seed"]).permutation(43)
        while (first := self.state["next"]) < 43:
            self.state["next"] += 10
            self.read.append(rows := order[first : first + 10])
            yield X[rows], Y[rows]
        self.state.update(seed=self.state["seed"] + 1, next=0)

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


class Dataset:
    """As Grain's: each pass is an iterator, whose state is bytes."""

    def __init__(self, seed, read):
        self.read, self.next = read, 0

    def __iter__(self):
        return DatasetIterator(self.read)


class DatasetIterator:
    def __init__(self, read):
        self.read, self.next = read, 0

    def __next__(self):
        if self.next >= 43:
            raise StopIteration
        self.read.append(rows := np.arange(43)[self.next : self.next + 10])
        self.next += 10
        return X[rows], Y[rows]

    def __iter__(self):
        return self

    def get_state(self):
        return bytes([self.next])

    def set_state(self, state):
        (self.next,) = state


def run(loader, folder=None, **options):
    return jaxgd.train(
        squared_error, np.zeros(3), loader, optax.adam(0.1), checkpoint=folder, **options
    )


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", [Iterator, Epochs, Dataset])
def test_a_run_stopped_at_any_step_goes_on_from_the_loaders_state(kind, drop_last, tmp_path):
    unbroken = run(kind(0, []), steps=12, drop_last=drop_last)
    for step in range(1, 13):
        # The budget lets the reader run far ahead of the step at which the callback stops.
        stop = {"record_every": 1, "callback": lambda _: True}
        result = run(kind(step - 1, []), tmp_path, steps=999, drop_last=drop_last, **stop)
    assert_same_bits((result.params, result.steps), (unbroken.params, 12))
    assert result.train_loss == pytest.approx(unbroken.train_loss)
    run(kind(99, read := []), tmp_path, steps=14, drop_last=drop_last)
    assert sum(len(rows) == 10 or not drop_last for rows in read) == 1 + 2  # one to compare


@pytest.mark.parametrize("kind", [Epochs, Dataset])
def test_more_epochs_go_on_after_a_finished_one(kind, tmp_path):
    for epochs in (1, 1, 2, 4):
        result = run(kind(epochs - 1, []), tmp_path, epochs=epochs)
    assert_same_bits((result.params, result.steps), (run(kind(0, []), epochs=4).params, 20))


def test_a_finished_iterator_gives_the_same_result_again(tmp_path):
    first, again = (run(iter(Dataset(0, [])), tmp_path) for _ in range(2))
    assert_same_bits((again.params, again.steps), (first.params, 5))


def test_a_state_keeps_its_types():
    state = {1: (b"\0", [None, 2**100, np.int16(3)]), "order": np.arange(6.0).reshape(2, 3).T}
    assert repr(loader_state.decoded(loader_state.encoded(state))) == repr(state)
    key = jax.random.key(3)
    assert loader_state.decoded(loader_state.encoded(key)) == key


def test_a_state_that_would_need_pickle_is_refused_before_the_first_step(tmp_path):
    loader = Iterator(0, [])
    loader.get_state = lambda: {"rng": loader.rng}
    with pytest.raises(TypeError, match=r"get_state must return bytes.*got a Generator"):
        run(loader, tmp_path, steps=5)
    assert run(loader, steps=5).steps == 5


def test_a_loader_without_the_state_is_refused(tmp_path):
    run(Iterator(0, []), tmp_path, steps=5)
    with pytest.raises(ValueError, match="has no set_state"):
        run(iter([(X, Y)]), tmp_path, steps=9)
