"""Races over several problems, against descent on a bowl in closed form, and the suite."""

import dataclasses
import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import plot
from jaxgd._studies import tuning
from jaxgd.problems import Problem, _layers, baselines, suite
from tests.plot.looking import assert_nothing_is_clipped, legend_of
from tests.studies.problems import bowl, descended, random_start, rates


def picky(learning_rate, steps):
    if steps > 30:
        raise ArithmeticError("too long for me")
    return optax.sgd(learning_rate)


TUNED = optax.sgd, rates(1, 1.5, 1.99)
RULES = {
    "tuned": TUNED,
    "twin": TUNED,
    "slow": (optax.sgd, rates(0.25, 0.5, 0.75)),
    "idle": (optax.sgd, rates(1e-6, 2e-6, 3e-6)),
    "wild": (optax.sgd, rates(1e12, 1e13, 1e14)),
    "picky": (picky, TUNED[1]),
}
PROBLEMS = [
    Problem(bowl, random_start, budget=30, target=2e-3),
    Problem(bowl, np.ones(3), budget=40, target=1e-3, name="fixed"),
]


def cost(x0, rate, problem):
    steps = range(problem.budget + 1)
    return next((k + 1 for k in steps if descended(x0, rate, k) <= problem.target), np.inf)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmark")


@pytest.fixture(scope="module")
def report(folder):
    with pytest.warns(RuntimeWarning, match="picky on fixed raised ArithmeticError: too long"):
        return jaxgd.benchmark(RULES, PROBLEMS, checkpoint=folder)


def test_a_score_is_the_area_under_the_profile_of_median_costs_on_the_test_seeds(report):
    fresh = [random_start(jax.random.key(seed)) for seed in range(3, 13)]
    costs = {
        name: [np.median([cost(x0, rate, PROBLEMS[0]) for x0 in fresh]), cost(1, rate, PROBLEMS[1])]
        for name, rate in (("tuned", 1.5), ("slow", 0.75))
    }
    assert {name: list(report.costs()[name].values()) for name in costs} == costs
    ratios, factors = np.divide(costs["slow"], costs["tuned"]), np.linspace(1, 4, 30_001)
    assert 0 < report.scores["slow"] == pytest.approx(np.mean(ratios <= factors[:, None]), 1e-3)
    low, high = report.intervals["slow"]
    assert low < report.scores["slow"] < high

    ax = plot.profile(report)
    assert legend_of(ax)[:2] == ["tuned (1.00)", "twin (1.00)"]
    drawn = ax.lines[list(report.scores).index("slow")].get_xydata()
    assert_allclose(drawn, np.column_stack([[1, *sorted(ratios), 4], [0, 0.5, 1, 1]]))
    assert_nothing_is_clipped(ax)
    assert "seconds to target" in plot.profile(report, "seconds").get_xlabel()


def test_a_rule_ties_with_itself_and_one_that_never_arrives_scores_0(report):
    assert report.scores["tuned"] == report.scores["twin"] == 1
    assert report.ties == ["tuned", "twin"]
    assert report.scores["idle"] == 0
    assert jaxgd.benchmark({"idle": RULES["idle"]}, PROBLEMS[1]).scores == {"idle": 0}


def test_a_report_without_test_seeds_gives_no_verdict(report):
    untested = {name: dataclasses.replace(x, tests={}) for name, x in report.studies.items()}
    text = str(jaxgd.Report(untested))
    assert "may be noise" in text and "behind" not in text and "interval" not in text
    assert "behind" in str(report) and jaxgd.Report({}).ratios() == {}


def test_a_rule_that_raises_or_diverges_fails_there_and_the_rest_is_kept(report):
    assert set(report.failures) == {("wild", "bowl"), ("wild", "fixed"), ("picky", "fixed")}
    assert "ArithmeticError: too long for me" in report.failures["picky", "fixed"]
    assert "diverged at every setting" in report.failures["wild", "bowl"]
    assert (report.scores["picky"], report.scores["wild"]) == (0.5, 0)
    assert "picky on fixed raised ArithmeticError: too long for me" in str(report)
    table = pd.DataFrame(report.table())
    assert list(table) == ["problem", *report.studies["bowl"].table()]
    assert table.groupby(["problem", "name"]).size().tolist() == [9] * 7 + [1] + [9] * 4
    assert table.iloc[-1][["status", "steps_to_target"]].tolist() == ["ERROR", np.inf]


def test_an_error_in_the_middle_of_a_run_is_a_failure_too():
    def refuse(grad):
        raise OSError("no update today")

    def update(grad, _):
        return jax.pure_callback(refuse, grad, grad, vmap_method="broadcast_all")

    rules = {"host": optax.stateless(update), "tuned": TUNED}
    with pytest.warns(RuntimeWarning, match="host on fixed raised"):
        report = jaxgd.benchmark(rules, PROBLEMS[1:])
    assert report.scores == {"tuned": 1, "host": 0}
    assert "no update today" in report.failures["host", "fixed"]


def test_a_benchmark_resumes_with_no_run_and_is_saved_whole(report, folder, monkeypatch, tmp_path):
    def no_group(*inputs, run=tuning.run_groups):
        assert not list(run(*inputs))
        return iter(())

    monkeypatch.setattr(tuning, "run_groups", no_group)
    again = jaxgd.benchmark({"slow": RULES["slow"]}, PROBLEMS, checkpoint=folder)
    assert again.costs("seconds")["slow"] == report.costs("seconds")["slow"]
    with pytest.raises(ValueError, match="'slow' is not the one in the checkpoint"):
        jaxgd.benchmark({"slow": TUNED}, PROBLEMS, checkpoint=folder)
    report.save(tmp_path / "report")
    loaded = jaxgd.load(tmp_path / "report")
    assert (str(loaded), loaded.areas("seconds")) == (str(report), report.areas("seconds"))


def test_ctrl_c_hands_back_the_finished_problems(monkeypatch):
    def interrupting(program, tables, shape, points, seeds, done, run=tuning.run_groups):
        if seeds == [0]:
            signal.raise_signal(signal.SIGINT)
        return run(program, tables, shape, points, seeds, done)

    monkeypatch.setattr(tuning, "run_groups", interrupting)
    with pytest.raises(jaxgd.Interrupted) as caught:
        jaxgd.benchmark({"tuned": TUNED}, PROBLEMS)
    assert list(caught.value.result.studies) == ["bowl"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxgd.benchmark(RULES, []), "at least one jaxgd.problems.Problem"),
        (lambda: jaxgd.benchmark(RULES, ["mlp"]), r"suite\('mlp'\)"),
        (lambda: jaxgd.benchmark(RULES, PROBLEMS[:1] * 2), "names must all differ"),
        (lambda: jaxgd.benchmark({"a": (optax.sgd, {"lr": 1})}), "keyword argument 'lr'"),
        (
            lambda: jaxgd.benchmark(RULES, [PROBLEMS[0], PROBLEMS[1].replace(objective=abs)]),
            "(?s)must return a scalar.*in the problem 'fixed'",
        ),
        (lambda: PROBLEMS[0].replace(budget=0), "budget must be a whole number"),
        (lambda: PROBLEMS[0].replace(target=None), "target must be a number"),
        (lambda: PROBLEMS[0].replace(epochs=3), "give its steps as budget"),
        (lambda: suite("resnet"), "must be one of 'quadratic'"),
        (lambda: plot.profile({}), "must be a jaxgd.Report"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_baselines_reach_a_target_of_the_suite_in_one_compilation_for_each_length(compilations):
    (problem,) = suite("quadratic")
    problem.start(jax.random.key(0))
    lengths = set()

    def noting(make):
        @functools.wraps(make)
        def made(*, steps, **settings):
            lengths.add((make, steps))
            return make(steps=steps, **settings)

        return made

    rules = {name: (noting(make), space) for name, (make, space) in baselines().items()}
    with compilations() as seen:
        report = jaxgd.benchmark(rules, [problem])
    assert report.studies["quadratic"].trials == dict.fromkeys(baselines(), 20)
    reached = np.count_nonzero(list(report.scores.values()))
    assert 2 <= reached <= 4
    assert 6 + reached <= len(seen) <= len(lengths) and not report.failures


def test_the_suite_is_the_one_for_which_its_targets_were_set(monkeypatch):
    """A changed figure calls for `python -m benchmarks baselines`, and for new targets."""
    # Only the starts' shapes matter here, and each size of draw would compile.
    monkeypatch.setattr(jax.random, "normal", lambda _, shape, dtype: np.zeros(shape, dtype))
    found = {}
    for problem in suite():
        shapes, wave = problem.start(jax.random.key(0)), np.float32(np.sin(np.arange(4096) ** 2))
        params = jax.tree.map(lambda x, wave=wave: wave[: x.size].reshape(x.shape) / 4, shapes)
        batch = [] if problem.data is None else [problem.options["validation"]]
        found[problem.name] = float(jax.jit(problem.objective)(params, *batch))
    recorded = {
        "quadratic": 1.14092,
        "valley": 1.89344,
        "logistic": 0.900091,
        "factorisation": 1.80157,
        "mlp": 1.12241,
        "autoencoder": 1.15178,
        "convnet": 1.78553,
        "transformer": 2.58952,
    }
    assert found == pytest.approx(recorded, rel=1e-4)


def test_the_suites_convolution_is_scipys():
    images, kernel = (np.random.default_rng(0).normal(size=x) for x in ((1, 6, 6, 2), (3, 3, 2)))
    layer = {"weights": kernel.reshape(18, 1), "bias": 0}
    found = jax.jit(_layers.convolve, static_argnums=2)(layer, jnp.asarray(images), 3)
    expected = scipy.signal.correlate(images[0], kernel, "valid")[::3, ::3]
    assert_allclose(found[0], expected, atol=1e-5)
