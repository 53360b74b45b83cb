"""Steps and seconds to tuned AdamW's validation loss, on `problems.realistic()`."""

import functools
import json
import statistics
from pathlib import Path

import jax

import jaxgd
from benchmarks import tuning
from benchmarks.harness import table, timed, workload

PICTURE = Path("output/fewer-steps.png")


def runs_of(problem, **options):
    """By rule, the call of `train` that `benchmarks.tuning` found for this problem."""
    x0 = problem.start(jax.random.key(tuning.TEST_SEEDS[0]))
    calls = {}
    for name, found in json.loads(tuning.TUNED.read_text())[problem.name].items():
        rule = functools.partial(tuning.BASELINES[name].make, **found["settings"])
        given = problem.options | {"steps": found["steps"], "seed": tuning.TEST_SEEDS[0]} | options
        call = functools.partial(jaxgd.train, problem.objective, x0, problem.data, rule, **given)
        calls[name] = found, call
    return calls


def race_on(problem, repeats):
    """A row for each rule. Each run is validated only at its start and its end."""
    calls = runs_of(problem, validate_every=problem.budget)
    first = {name: timed(call).seconds for name, (_, call) in calls.items()}
    turns = [{name: timed(x).seconds for name, (_, x) in calls.items()} for _ in range(repeats)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in calls}
    for name, (found, _) in calls.items():
        has_reached = found["loss"] <= problem.target
        yield {
            "problem": problem.name,
            "rule": name,
            "steps": found["steps"],
            "loss": f"{found['loss']:g}",
            "seconds": seconds[name],
            "first call": first[name],
            "ratio": seconds["AdamW"] / seconds[name] if has_reached else 0.0,
            "missed": name == "kl_shampoo"
            and not (has_reached and 2 * found["steps"] <= problem.budget),
        }


@workload("31", "kl_shampoo, untuned, to tuned AdamW's loss on problems.realistic()", False)
def fewer_steps(options):
    problems = [x for x in jaxgd.problems.realistic() if x.name != tuning.OVERFITS]
    problems = problems[: max(1, round(len(problems) * (options.size or 1)))]
    rows = [row for problem in problems for row in race_on(problem, options.repeats)]
    ratios = [row["ratio"] for row in rows if row["rule"] == "kl_shampoo"]
    mean = statistics.geometric_mean(ratios) if all(ratios) else 0.0
    rows.append({"problem": "geometric mean", "rule": "kl_shampoo", "ratio": mean, "target": 1.5})
    return table(rows, "A ratio of 0 means that the whole budget was not enough.")


@workload("31-curves", "draw the README's loss curves", False)
def loss_curves(options):
    import matplotlib.pyplot as plt

    labels = {"AdamW": "AdamW, best of 20 trials", "kl_shampoo": "kl_shampoo, untuned"}
    problems = jaxgd.problems.realistic("char-transformer", "burgers", "char-wavenet")
    figure, panels = plt.subplots(1, len(problems), figsize=(10, 2.9), layout="constrained")
    for problem, axes in zip(problems, panels, strict=True):
        calls = runs_of(problem)
        for name, label in labels.items():
            history = calls[name][1]().history
            axes.plot(history.validation_step[1:], history.validation[1:], label=label)
        axes.axhline(problem.target, color="grey", linestyle=":")
        is_wide = history.validation[1] > 5 * problem.target
        axes.set(title=problem.name, xlabel="steps", yscale="log" if is_wide else "linear")
    panels[0].set_ylabel("validation loss")
    panels[0].legend()
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=90)
    return table([{"picture": str(PICTURE)}])
