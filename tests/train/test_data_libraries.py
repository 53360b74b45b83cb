"""The loaders and data sets of PyTorch, Hugging Face and Grain."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxgd
from jaxgd._train.data import resuming
from tests.train.loaders import assert_same_run, run, seen

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NUMBERS, Y = np.arange(64), np.arange(64) / 8
VALIDATED = {"validation_loss": lambda p, batch, state: ((p - batch[1]) ** 2).mean()}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def tensors(torch, y=Y):
    return torch.utils.data.TensorDataset(torch.tensor(NUMBERS), torch.tensor(y))


def hugging_face(y=Y):
    return pytest.importorskip("datasets").Dataset.from_dict({"number": NUMBERS, "y": y})


def grain_rows(y=Y):
    return pytest.importorskip("grain").MapDataset.source(list(zip(NUMBERS, y, strict=True)))


def by_hand(loader, epochs, set_epoch=lambda epoch: None):
    rows = []
    for epoch in range(epochs):
        set_epoch(epoch)
        rows += [np.asarray(x["number"] if isinstance(x, dict) else x[0]) for x in loader]
    return np.array(rows)


def resumed(make, folder, stops=(5, 8, 9, 20, 24, 32)):
    return [run(make(), folder, steps=steps) for steps in stops][-1]


@pytest.mark.parametrize("reread_bytes", [0, resuming.REREAD_BYTES])
@pytest.mark.parametrize("seeded", ["loader", "sampler", "globally"])
def test_a_shuffling_data_loader_resumes(torch, tmp_path, monkeypatch, seeded, reread_bytes):
    def make(seed=1):
        torch.manual_seed(seed)
        data, own = torch.utils.data, torch.Generator().manual_seed(seed)
        if seeded == "sampler":
            sampler = data.RandomSampler(NUMBERS, replacement=True, generator=own)
            return data.DataLoader(tensors(torch), 8, sampler=sampler)
        generator = own if seeded == "loader" else None
        return data.DataLoader(tensors(torch), 8, shuffle=True, generator=generator)

    monkeypatch.setattr(resuming, "REREAD_BYTES", reread_bytes)
    assert_array_equal(seen(resumed(make, tmp_path)), by_hand(make(), 4))
    with pytest.raises(ValueError, match="needs the same seed"):
        run(make(seed=2), tmp_path, steps=40)


@pytest.mark.parametrize("shared", [False, True])
def test_a_validation_loader_does_not_change_the_training_order(torch, tmp_path, shared):
    def make():
        torch.manual_seed(0)
        options = {"shuffle": True, "generator": torch.Generator() if shared else None}
        return [torch.utils.data.DataLoader(tensors(torch), 8, **options) for _ in range(2)]

    def validated(folder, steps):
        data, validation = make()
        return run(data, folder, steps=steps, validation=validation, **VALIDATED)

    unbroken = validated(None, 32)
    assert_array_equal(seen(unbroken), by_hand(make()[0], 4))
    validated(tmp_path, 20)
    assert_same_run(validated(tmp_path, 32), unbroken)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_distributed_sampler_is_told_each_epoch(torch, tmp_path, is_wrapped):
    data = torch.utils.data
    sampler = data.DistributedSampler(NUMBERS, num_replicas=2, rank=1, seed=3)
    options = {"batch_size": 8, "sampler": sampler}
    if is_wrapped:
        options = {"batch_sampler": data.BatchSampler(sampler, 8, False)}
    loader = data.DataLoader(tensors(torch), **options)
    found = seen(resumed(lambda: loader, tmp_path, (3, 10, 16)))
    assert_array_equal(found, by_hand(loader, 4, sampler.set_epoch))
    assert (found[:4] != found[4:8]).any()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_shuffled_iterable_dataset_resumes(tmp_path, is_mapped):
    def make(y=Y):
        rows = hugging_face(y).to_iterable_dataset(num_shards=4)
        rows = rows.map(lambda row: row) if is_mapped else rows
        return rows.shuffle(seed=0, buffer_size=16).batch(8).with_format("numpy")

    expected = by_hand(loader := make(), 4, loader.set_epoch)
    assert (expected[:8] != expected[8:16]).any()
    assert_array_equal(seen(resumed(make, tmp_path / "new")), expected)
    with pytest.raises(ValueError, match="the data has other values"):
        run(make(-Y), tmp_path / "new", steps=32)
    next(iter(reused := make()))
    assert_array_equal(seen(resumed(lambda: reused, tmp_path / "reused", (5, 20, 32))), expected)
    assert_array_equal(seen(run(reused, steps=32)), expected)


@pytest.mark.parametrize("passes", [1, None])
def test_a_grain_iterator_resumes_and_is_compared(tmp_path, passes):
    def make(y=Y):
        options = pytest.importorskip("grain").ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return grain_rows(y).shuffle(0).repeat(passes).batch(8).to_iter_dataset(options)

    assert_same_run(resumed(make, tmp_path), run(make(), steps=32))
    with pytest.raises(ValueError, match="the data has other values"):
        run(make(-Y), tmp_path, steps=32)


@pytest.mark.parametrize("library", ["torch", "datasets", "numpy format", "grain"])
def test_a_data_set_of_rows_trains_and_resumes_as_arrays_do(tmp_path, library):
    dataset = {
        "torch": lambda: tensors(pytest.importorskip("torch")),
        "datasets": hugging_face,
        "numpy format": lambda: hugging_face().with_format("numpy"),
        "grain": grain_rows,
    }[library]()
    for steps in (11, 20):
        found = run(jaxgd.rows(dataset), tmp_path, batch_size=8, steps=steps, seed=5)
    expected = run((NUMBERS, Y), batch_size=8, steps=20, seed=5)
    assert_array_equal(seen(found), seen(expected))
    assert found.params == pytest.approx(expected.params, rel=1e-12)
    with pytest.raises((TypeError, ValueError), match=r"jaxgd\.rows\(dataset\)"):
        run(dataset)
