"""A model split over four devices, a 2 x 2 mesh or two processes trains as on one device."""

import shutil
import signal

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.train import sharded_job as job
from tests.train.test_processes import answer, free_port, started

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def start(*arguments):
    return started(*arguments, module="sharded_job")


@pytest.fixture(scope="module")
def alone():
    return job.numbers(job.fit(job.X0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def four(folder):
    with start("four_devices", folder / "four") as process:
        found = answer(process)
    shutil.copytree(folder / "four", folder / "four to one")
    return found


@pytest.mark.parametrize("name", ["fsdp", "automatic", "explicit", "typed"])
def test_a_split_model_agrees_with_one_device_and_keeps_its_shardings(alone, four, name):
    assert_allclose(four["numbers"][name], alone, rtol=1e-7)
    assert four["kept"][name]


def test_shard_splits_large_leaves_and_restore_follows_its_template(four):
    assert four["shards"] == {"frozen": [16, 64], "up": [64, 32], "down": [32, 32], "out": [32]}
    assert four["restored"]


def test_sparse_rows_and_no_rows_suit_a_split_model(four):
    assert_allclose(four["other inputs"], job.other_inputs(job.X0), rtol=1e-9)


@pytest.fixture(scope="module")
def two(four, folder):
    path, port = folder / "two", free_port()
    with start("killed_in_a_save", path, port, 0), start("killed_in_a_save", path, port, 1) as b:
        assert b.wait(300) == -signal.SIGKILL
    left = sorted(file.name[:17] for file in path.glob("s*"))
    port = free_port()
    with start("resumed", path, port, 0) as a, start("resumed", path, port, 1) as b:
        return answer(a), answer(b), left


def test_two_processes_agree_with_one_device(alone, two):
    assert two[0]["numbers"] == two[1]["numbers"] and two[0]["kept"] and two[1]["kept"]
    for numbers in two[0]["numbers"].values():
        assert_allclose(numbers, alone, rtol=1e-7)


def test_a_save_that_one_process_did_not_finish_does_not_count(two, folder):
    assert "shards-0000000008" in two[2] and max(two[2]).startswith("step-0000000006")
    assert two[0]["numbers"]["resumed"] == two[0]["numbers"]["unbroken"]
    steps = [file.name.split("-")[1][:10] for file in sorted((folder / "two").glob("s*"))]
    assert list(map(int, steps)) == [10, 10, 12, 12, 10, 12]


def test_a_split_result_is_saved_in_pieces_and_loaded_on_to_its_mesh(four, two):
    for found in (four, *two[:2]):
        assert found["comes back"] and found["pieces"]["stored"] and found["pieces"]["loaded"]
        assert found["pieces"]["peak"] < 2**23  # a quarter of the largest leaf
    assert [x["pieces"]["refusal"] for x in two[:2]] == ["NotADirectoryError", "RuntimeError"]


def test_a_bad_argument_in_one_process_ends_both(two):
    assert "error in process 1" in two[0]["refusal"] and "steps must be" in two[1]["refusal"]


@pytest.mark.parametrize("name", ["four to one", "arrays"])
def test_a_sharded_checkpoint_resumes_on_one_device(alone, two, folder, name):
    assert jaxgd.restore(folder / name, job.X0).steps == 6
    assert_allclose(job.numbers(job.fit(job.X0, checkpoint=folder / name)), alone, rtol=1e-7)


def test_a_lost_file_of_shards_falls_back_to_the_checkpoint_before(two, folder, tmp_path):
    copy = shutil.copytree(folder / "two", tmp_path / "copy")
    max(copy.glob("shards-*")).unlink()
    with pytest.warns(RuntimeWarning, match="lacks its file of shards"):
        assert jaxgd.restore(copy, job.X0).steps == 10


def test_loader_states_of_two_processes_do_not_suit_one(two, folder):
    loader = job.Loader(jax.make_mesh((1,), ("rows",)))
    with pytest.raises(ValueError, match="different loader states for 2 processes"):
        job.fit(job.X0, loader, checkpoint=folder / "two")


def test_shard_on_one_device_changes_no_value():
    x0 = {"w": np.arange(2.0**13), "name": "text", "count": np.int64(3)}
    split = jaxgd.shard(x0, jax.devices()[:1])
    assert (split["w"].dtype, split["name"], split["count"]) == (np.float64, "text", 3)
    assert_allclose(split["w"], x0["w"], rtol=0)
