"""Checkpoints and saved studies."""

import functools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core import storage
from jaxgd._studies import tuning
from tests.studies import saved
from tests.studies.problems import (
    CURVATURES,
    X,
    Y,
    any_winner,
    assert_same_run,
    assert_same_study,
    bowl,
    descended,
    rates,
    squared_error,
)

STORED = Path(__file__).parent / "format-1"

pytestmark = any_winner


class Killed(BaseException):
    pass


@pytest.fixture
def groups_run(monkeypatch):
    """The groups that get run. Setting `limit` kills the study before any more."""

    class Groups(list):
        limit = None

    def counting(*inputs, run=tuning.run_groups):
        for group in run(*inputs):
            if len(seen) == seen.limit:
                raise Killed
            seen.append(group)
            yield group

    seen = Groups()
    monkeypatch.setattr(tuning, "run_groups", counting)
    return seen


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return saved.study(checkpoint=folder), folder


@pytest.mark.parametrize("limit", [2, 4])  # while tuning, and while testing
def test_a_killed_study_resumes_and_equals_an_unbroken_one(whole, groups_run, tmp_path, limit):
    groups_run.limit = limit
    with pytest.raises(Killed):
        saved.study(checkpoint=tmp_path)
    groups_run.limit = None
    resumed = saved.study(checkpoint=tmp_path)
    assert len(groups_run) == 3 + 3 + 1 + 3
    assert_same_study(resumed, whole[0])
    for ours, theirs in zip(resumed.candidates, whole[0].candidates, strict=True):
        assert_same_run(ours.result, theirs.result, rtol=0)


def test_one_more_rule_runs_only_that_rule(whole, groups_run, tmp_path):
    folder = shutil.copytree(whole[1], tmp_path / "copy")
    study = saved.study({"new": optax.sgd(0.1, momentum=0.5)} | saved.RULES, checkpoint=folder)
    assert sum(len(group.places) for group in groups_run) == 2 + 6
    assert_array_equal(study.table()["seconds"][2:], whole[0].table()["seconds"])
    assert_array_equal(study.tests["new"].values, study.tests["heavy"].values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 21}, "another problem: steps is 21, but was 20"),
        ({"seeds": 3}, r"seeds is \[0, 1, 2\], but was \[0, 1\]"),
        ({"x0": lambda key: saved.start(key) | {"x": np.ones(3)}}, "the start has other values"),
        ({"fun": lambda p: bowl(p["x"] - 1e-9)}, "the objective or an option has other code"),
        ({"bounds": (-9, 9)}, "the objective or an option has other code"),
        ({"rules": {"sgd": (optax.sgd, rates(0.5, 1.5, 1))}}, "'sgd' .* its settings"),
        ({"rules": {"heavy": optax.sgd(0.1, momentum=0.6)}}, "'heavy' .* other code or constants"),
    ],
)
def test_a_changed_problem_or_rule_is_refused_before_any_run(whole, groups_run, changes, message):
    if "rules" in changes:
        changes = {"rules": {"new": optax.sgd(1.0)} | changes["rules"]}
    with pytest.raises(ValueError, match=message):
        saved.study(checkpoint=whole[1], **changes)
    assert not groups_run


def test_changed_data_is_refused_and_keys_in_a_rules_state_resume(tmp_path, groups_run):
    def study(y):
        rules = {"noisy": optax.chain(optax.add_noise(0.1, 0.5, key=3), optax.sgd(0.1))}
        options = {"data": (X, y), "steps": 2, "batch_size": 53, "checkpoint": tmp_path}
        return jaxgd.compare(squared_error, np.zeros(3), rules, **options)

    first, again = study(Y), study(Y.copy())
    assert len(groups_run) == 1
    assert again.best.result.rule_state[0].rng_key == first.best.result.rule_state[0].rng_key
    with pytest.raises(ValueError, match="another problem: data has other values"):
        study(Y + (np.arange(53) == 30))


def test_args_may_hold_an_array_of_names(tmp_path, groups_run):
    def value(x, names):
        return bowl(x) + x[list(names).index("age")]

    def study(*names):
        options = {"args": (np.array(names, object),), "steps": 2, "checkpoint": tmp_path}
        return jaxgd.compare(value, np.ones(3), {"plain": optax.sgd(0.1)}, **options)

    assert_same_study(study("age", "dose"), study("age", "dose"))
    assert len(groups_run) == 1
    with pytest.raises(ValueError, match="another problem"):
        study("dose", "age")


def test_a_changed_start_of_a_test_seed_is_refused(whole):
    def start(key):
        return saved.start(jax.random.key(99) if jax.random.key_data(key)[-1] == 7 else key)

    with pytest.raises(ValueError, match="it ran from another start"):
        saved.study(checkpoint=whole[1], x0=start)


def test_a_change_inside_a_callback_is_refused(tmp_path, groups_run):
    def study(rate):
        def update(grad, _):
            return jax.pure_callback(lambda x: -rate * x, grad, grad, vmap_method="broadcast_all")

        rules = {"host": optax.stateless(update)}
        return jaxgd.compare(bowl, np.ones(3, np.float32), rules, steps=3, checkpoint=tmp_path)

    first = study(0.5)
    with pytest.warns(RuntimeWarning, match="cannot see the Python in the callbacks"):
        assert_same_study(study(0.5), first)
        with pytest.raises(ValueError, match="now gives other values"):
            study(0.45)
    assert len(groups_run) == 1


def test_a_damaged_group_is_run_again(whole, groups_run, tmp_path):
    folder = shutil.copytree(whole[1], tmp_path / "copy")
    file = next(folder.glob("sgd*/group-*"))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(RuntimeWarning, match="damaged.*made again"):
        assert_same_study(saved.study(checkpoint=folder), whole[0])
    assert len(groups_run) == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="its two devices are CPUs")
def test_another_process_resumes_and_spreads_its_groups_over_two_devices(whole, tmp_path):
    folder = shutil.copytree(whole[1], tmp_path / "copy")
    shutil.rmtree(next(folder.glob("sgd*")))
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", saved.__name__]
    subprocess.run([*command, folder, tmp_path / "file"], cwd=STORED.parents[2], check=True)
    table, expected = jaxgd.load(tmp_path / "file").table(), whole[0].table()
    assert_allclose(table["value"], expected["value"], rtol=1e-12)
    assert_array_equal(table["seconds"][6:], expected["seconds"][6:])
    assert len(list(folder.glob("sgd*/group-*"))) == 2 + 2  # of 4 runs, though 2 fit a device


def test_a_saved_study_opens_whole(whole, tmp_path):
    whole[0].save(tmp_path / "study")
    loaded = jaxgd.load(tmp_path / "study")
    assert str(loaded) == str(whole[0])
    assert_same_study(loaded, whole[0])
    found, expected = (x.leaders["heavy"].result for x in (loaded, whole[0]))
    assert jax.tree.all(jax.tree.map(np.array_equal, found.params, expected.params))
    assert_array_equal(found.history.value, expected.history.value)
    assert_array_equal(found.rule_state[0]["trace"]["x"], expected.rule_state[0].trace["x"])


def test_classes_schedules_and_rare_dtypes_are_saved_as_plain_data(tmp_path):
    class Model(eqx.Module):
        z: jax.Array
        frozen: dict
        act: object
        a: jax.Array

    def make(learning_rate, pair):
        return optax.sgd(learning_rate)

    def fun(model):
        return jnp.sum(model.a.astype(float) ** 2) + jnp.abs(model.z) ** 2

    x0 = Model(jnp.array(1j), {3: jnp.arange(2)}, jnp.tanh, jnp.ones(2, jnp.bfloat16))
    settings = [{"learning_rate": optax.constant_schedule(0.25), "pair": (1, 0.5)}]
    jaxgd.sweep(fun, x0, make, settings, steps=2).save(tmp_path / "study")
    best = jaxgd.load(tmp_path / "study").best
    assert best.settings == {"learning_rate": "<lambda>", "pair": (1, 0.5)}
    params = best.result.params
    assert (params["z"], params["act"], list(params["frozen"][3])) == (0.25j, "tanh", [0, 1])
    assert params["a"].dtype == jnp.bfloat16 and list(params["a"]) == [0.25, 0.25]


def test_settings_that_hold_numpys_numbers_or_lists_come_back(tmp_path):
    def make(learning_rate, pair, sizes):
        return optax.sgd(learning_rate)

    grid = rates(0.25, 0.5, 1) | {"pair": [(np.float64(1 / 3), np.int64(2))], "sizes": [[1, 2]]}
    study = jaxgd.sweep(bowl, np.ones(3), make, grid, steps=30)
    study.save(tmp_path / "study")
    loaded = jaxgd.load(tmp_path / "study")
    assert loaded.best.settings == {"learning_rate": 1, "pair": (1 / 3, 2), "sizes": [1, 2]}
    assert loaded.best.settings_text == "learning_rate=1, pair=(0.333, 2), sizes=[1, 2]"
    assert_same_study(loaded, study)


def test_files_of_format_1_open_and_resume(groups_run, tmp_path):
    folder = shutil.copytree(STORED / "folder", tmp_path / "copy")
    with pytest.warns(RuntimeWarning, match="was saved by jaxgd 0.1.0.* no check"):
        resumed = saved.study(checkpoint=folder)
    assert not groups_run
    with pytest.raises(ValueError, match="steps is 21, but was 20"):
        saved.study(checkpoint=folder, steps=21)
    for change in (
        {"rules": {"heavy": optax.sgd(0.1, momentum=0.55)}},
        {"fun": lambda p: bowl(p["x"] - 0.01)},
    ):
        with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="gives other values"):
            saved.study(checkpoint=folder, **change)
    report = jaxgd.load(STORED / "benchmark.safetensors")
    for study in (resumed, jaxgd.load(STORED / "study.safetensors"), report.studies["bowl"]):
        assert (study.best.name, study.best.settings) == ("sgd", {"learning_rate": 1.5})
        assert_allclose(study.best.result.params["x"], CURVATURES * (1 - 1.5 * CURVATURES) ** 20)
        finals = [descended(CURVATURES + seed, 1.5, 20) for seed in range(2, 8)]
        assert_allclose([run.value for run in study.tests["sgd"].runs], finals)
    assert report.scores == {"sgd": 1, "heavy": 0}


@pytest.mark.filterwarnings("ignore:checkpoint .* was saved by:RuntimeWarning")
def test_a_folder_of_release_0_2_resumes_without_its_repeated_draws(groups_run, tmp_path):
    folder = shutil.copytree(STORED / "release-0.2", tmp_path / "copy")
    table = saved.small_study(saved.DRAWN, checkpoint=folder).table()
    assert sorted(table["times"]) == [1, 2, 3]
    assert_allclose(table["value"], [descended(1, 0.5**k, 20) for k in table["times"]])
    with pytest.raises(ValueError, match=r"is now given 20, which functools.partial\(..., steps=1"):
        saved.small_study(saved.DECAYED, checkpoint=folder)
    saved.small_study({"decayed": functools.partial(saved.decayed, steps=1000)}, checkpoint=folder)
    assert not groups_run


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[::-1]])
def test_a_damaged_problem_file_has_a_remedy_that_keeps_the_runs(
    whole, groups_run, tmp_path, damage
):
    folder = shutil.copytree(whole[1], tmp_path / "copy")
    file = folder / "problem.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match="problem.safetensors is damaged.*delete that file"):
        saved.study(checkpoint=folder)
    file.unlink()
    with pytest.warns(RuntimeWarning, match="has lost problem.safetensors"):
        assert_same_study(saved.study(checkpoint=folder), whole[0])
        with pytest.raises(ValueError, match="other code or constants"):
            saved.study(checkpoint=folder, steps=21)
    assert not groups_run


TERMINATED = """
import os, signal, sys
from jaxgd._studies import tuning
from tests.studies import saved

def signalled(*inputs, run=tuning.run_groups):
    for group in run(*inputs):
        os.kill(os.getpid(), signal.SIGTERM)  # before the group is saved
        yield group

tuning.run_groups = signalled
saved.study(checkpoint=sys.argv[1])
"""


def test_sigterm_saves_the_current_group_and_then_ends_the_process(whole, groups_run, tmp_path):
    ended = subprocess.run([sys.executable, "-c", TERMINATED, tmp_path], cwd=STORED.parents[2])
    assert ended.returncode == -signal.SIGTERM
    assert_same_study(saved.study(checkpoint=tmp_path), whole[0])
    assert len(groups_run) == 3 + 3 + 1 + 3 - 1


@pytest.mark.parametrize("kind", ["study", "benchmark"])
def test_the_users_sigterm_handler_runs_once_the_group_is_saved(monkeypatch, tmp_path, kind):
    def signalled(*inputs, run=tuning.run_groups):
        for group in run(*inputs):
            signal.raise_signal(signal.SIGTERM)
            yield group

    monkeypatch.setattr(tuning, "run_groups", signalled)
    files = []
    before = signal.signal(signal.SIGTERM, lambda *_: files.extend(tmp_path.rglob("group-*")))
    try:
        with pytest.raises(jaxgd.Interrupted):
            if kind == "study":
                saved.study(checkpoint=tmp_path)
            else:
                problem = jaxgd.problems.Problem(bowl, np.ones(3), budget=20, target=0.1)
                jaxgd.benchmark(saved.RULES, [problem], checkpoint=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(files) == 1


def test_a_url_is_refused_and_the_home_folder_is_expanded(whole, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    url = "memory://bucket/run"
    for call in (
        lambda: saved.study(checkpoint=url),
        lambda: jaxgd.benchmark(saved.RULES, checkpoint=url),
        lambda: whole[0].save(url),
        lambda: jaxgd.load(url),
    ):
        with pytest.raises(ValueError, match="must be a local path"):
            call()
    saved.study(checkpoint="~/runs").save("~/study")
    assert_same_study(jaxgd.load("~/study"), whole[0])
    with pytest.raises(ValueError, match="is a study's checkpoint"):
        jaxgd.load("~/runs")
    assert [x.name for x in tmp_path.iterdir()] == ["home"]


def test_a_newer_or_hollow_file_is_refused(tmp_path):
    for version, message in ((2, "format version 2"), (1, "does not hold a whole study")):
        storage.write(tmp_path / "file", "study", version, {"studies": {"": {}}}, {})
        with pytest.raises(ValueError, match=message):
            jaxgd.load(tmp_path / "file")


def test_load_says_how_to_open_a_studys_checkpoint():
    with pytest.raises(ValueError, match="is a study's checkpoint. Repeat its call"):
        jaxgd.load(STORED / "folder")
