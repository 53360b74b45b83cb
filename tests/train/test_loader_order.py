"""A resumed loader gives the rows of an unbroken run, or is refused."""

import gc
import random
import shutil
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgd._core import storage
from jaxgd._train.data import resuming
from tests.train.loaders import ByEpoch, Stateful, assert_same_run, batch, run, seen

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STOPS = (1, 5, 8, 9, 16, 20, 27)


class Rewinding(Stateful):
    def __iter__(self):
        self.index = 0
        return super().__iter__()


class RewindingLate(Stateful):
    def __iter__(self):
        self.index = 0
        yield from super().__iter__()


class WithStateDict(ByEpoch):
    """As in torchdata, a pass starts afresh unless a state was just loaded."""

    index = loaded = reads = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.loaded = state["index"]

    def __iter__(self):
        self.index, self.loaded = self.loaded, 0
        while self.index < 8:
            self.index, self.reads = self.index + 1, self.reads + 1
            yield batch(self.epoch, self.index - 1)


class LosingItsBuffer(WithStateDict):
    def load_state_dict(self, state):
        self.loaded = state["index"] + 2


class NeedingAPickle(WithStateDict):
    def state_dict(self):
        return {"lock": object()}


class Augmenting:
    """It draws for each batch, from a generator that runs on through the epochs."""

    def __init__(self, shuffles=True):
        self.rng, self.shuffles = np.random.default_rng(0), shuffles

    def __iter__(self):
        order = self.rng.permutation(64) if self.shuffles else np.arange(64)
        for numbers in np.split(order, 8):
            yield numbers, numbers + self.rng.normal(size=8)


class OnGlobalSeeds:
    def __init__(self, seed=0):
        random.seed(seed)
        np.random.seed(seed)

    def __iter__(self):
        for numbers in np.split(np.random.permutation(64), 8):
            yield numbers, numbers + random.random()


KINDS = [ByEpoch, Stateful, Rewinding, RewindingLate, WithStateDict, LosingItsBuffer]


@pytest.mark.parametrize("kind", [*KINDS, NeedingAPickle, Augmenting, OnGlobalSeeds])
def test_a_run_resumed_within_and_between_epochs_equals_an_unbroken_one(kind, tmp_path):
    for steps in STOPS:
        resumed = run(kind(), tmp_path / "steps", steps=steps)
    assert_same_run(resumed, run(kind(), steps=STOPS[-1]))
    for epochs in (1, 1, 3):
        resumed = run(kind(), tmp_path / "epochs", epochs=epochs)
    assert_same_run(resumed, run(kind(), steps=24))


def test_a_state_dict_spares_the_replay(tmp_path):
    run(WithStateDict(), tmp_path, steps=21)
    run(loader := WithStateDict(), tmp_path, steps=23)
    assert (loader.reads, loader.calls) == (4, [2])  # one to compare, two steps and one ahead


def test_a_rewinding_loader_of_equal_batches_keeps_the_length_of_its_epoch(tmp_path):
    class Constant(Rewinding):
        def __iter__(self):
            return (batch(0, 0) for _ in super().__iter__())

    run(Constant(), tmp_path, steps=5)
    assert run(Constant(), tmp_path, epochs=1).steps == 8


def noisy(kind):
    class Noisy(kind):
        def __iter__(self):
            rng = np.random.default_rng()
            return ((numbers, y + rng.normal()) for numbers, y in super().__iter__())

    return Noisy()


def test_a_rewinding_loader_that_cannot_be_replayed_is_told_the_contract(tmp_path):
    run(noisy(Rewinding), tmp_path, steps=5)
    with pytest.raises(ValueError, match="__iter__ must go on with the batch that follows"):
        run(noisy(Rewinding), tmp_path, epochs=1)


def test_randomness_beyond_the_state_is_warned_of(tmp_path):
    run(noisy(Stateful), tmp_path, steps=13)
    with pytest.warns(RuntimeWarning, match="able to check the data .*random beyond its state"):
        resumed = run(noisy(Stateful), tmp_path, steps=20)
    assert_array_equal(seen(resumed), seen(run(Stateful(), steps=20)))


@pytest.mark.parametrize("budget", [{"steps": 1}, {"steps": 13}, {"epochs": 2}])
def test_a_loader_with_a_state_and_other_data_is_refused(tmp_path, budget):
    run(Stateful(), tmp_path, **budget)
    with pytest.raises(ValueError, match="another run: the data has other values, in batch"):
        run(Stateful(sign=-1), tmp_path, **budget)
    forced = run(Stateful(sign=-1), tmp_path, steps=19, resume="force")
    assert_array_equal(seen(forced), seen(run(Stateful(), steps=19)))
    assert run(Stateful(sign=-1), tmp_path, steps=20).steps == 20


def test_epochs_too_long_to_read_again_are_matched_warned_of_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "REREAD_BYTES", 0)
    for steps in (20, 30):
        resumed = run(OnGlobalSeeds(), tmp_path / "global", steps=steps)
    assert_same_run(resumed, run(OnGlobalSeeds(), steps=30))
    run(Augmenting(), tmp_path / "rows", steps=20)
    with pytest.raises(ValueError, match="does not come back to batch 4 of epoch 3"):
        run(Augmenting(), tmp_path / "rows", steps=30)
    run(Augmenting(shuffles=False), tmp_path / "noise", steps=20)
    with pytest.warns(RuntimeWarning, match="the random changes that the loader makes"):
        run(Augmenting(shuffles=False), tmp_path / "noise", steps=30)


def test_validation_leaves_the_global_generators_to_the_training_data(tmp_path):
    def validated(folder, steps):
        options = {"validation_loss": lambda p, x, state: ((p - x[1]) ** 2).mean()}
        return run(OnGlobalSeeds(), folder, steps=steps, validation=OnGlobalSeeds(), **options)

    unbroken = validated(None, 30)
    assert unbroken.params == run(OnGlobalSeeds(), steps=30).params
    validated(tmp_path, 20)
    assert_same_run(validated(tmp_path, 30), unbroken)


def test_epochs_count_from_the_callers_and_not_from_an_earlier_runs():
    loader = ByEpoch()
    for _ in range(2):
        run(loader, epochs=3)
    loader.set_epoch(7)
    run(loader, epochs=2)
    assert loader.calls == [0, 1, 2, 0, 1, 2, 7, 7, 8]


def test_a_state_too_large_for_a_header_resumes(tmp_path, monkeypatch):
    class Large(Stateful):
        def get_state(self):
            return super().get_state(), bytes(10_000)

        def set_state(self, state):
            super().set_state(state[0])

    monkeypatch.setattr(storage, "DESCRIPTION_BYTES", 5000)
    run(Large(), tmp_path, steps=5)
    assert int.from_bytes(next(tmp_path.glob("step-*")).read_bytes()[:8], "little") < 5000
    assert_same_run(run(Large(), tmp_path, steps=12), run(Stateful(), steps=12))


class NeverTold(ByEpoch):
    set_epoch = None


@pytest.mark.parametrize(
    "name, kind, as_it_was",
    [
        ("replayed-20", WithStateDict, NeverTold),
        ("replayed-16", WithStateDict, NeverTold),
        ("stateful-13", Stateful, Stateful),
        ("stateful-8", Stateful, Stateful),
        ("stateful-16", Stateful, Stateful),
    ],
)
def test_a_loader_in_a_checkpoint_of_format_2_goes_on_as_it_began(tmp_path, name, kind, as_it_was):
    folder = shutil.copytree(Path(__file__).parent / "format-2" / name, tmp_path / "run")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        run(kind(), folder, epochs=-(-int(name.split("-")[1]) // 8))
        run(kind(), folder, steps=27)
    assert_same_run(run(kind(), folder, steps=35), run(as_it_was(), steps=35))


@pytest.mark.parametrize("name, kind", [("replayed", OnGlobalSeeds), ("stateful", WithStateDict)])
def test_a_loader_in_a_stored_checkpoint_of_format_3_resumes(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(resuming, "REREAD_BYTES", 0)
    folder = shutil.copytree(Path(__file__).parent / "format-3" / name, tmp_path / "run")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*able to check the loss \(saved by JAX")
        resumed = run(kind(), folder, steps=30)
    assert_array_equal(seen(resumed), seen(run(kind(), steps=30)))


def test_a_loader_is_let_go_when_the_run_returns(tmp_path):
    """Its worker processes would otherwise live until the next collection."""
    gc.disable()
    try:
        for folder, steps in ((None, 5), (tmp_path, 5), (tmp_path, 12)):
            held = weakref.ref(loader := WithStateDict())
            run(loader, folder, steps=steps)
            del loader
            assert held() is None
    finally:
        gc.enable()
