"""Model both the mean and the spread of a response, and draw its quantile curves.

The data are simulated weights of children, whose spread grows with age and differs by sex.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

from jaxgd import boosting, plot

OUTPUT = Path(__file__).parents[1] / "output"
OUTPUT.mkdir(exist_ok=True)

rng = np.random.default_rng(0)
age, sex = rng.uniform(0, 10, 1000), rng.choice(["boy", "girl"], 1000)
mean = 3.5 + 7 * (1 - np.exp(-1.5 * age)) + 2 * age - 0.8 * (sex == "girl")
weight = rng.normal(mean, (0.5 + 0.35 * age) * np.where(sex == "girl", 1.3, 1))
children = {"age": age, "sex": sex}

learners = {
    "mu": {"age": boosting.spline(monotone="increasing")},
    "sigma": {"age": boosting.spline()},
}
bands = boosting.bands(children, weight, 30, family="normal", steps=500, learners=learners)
model = bands.model
print(model)

figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
ages = np.linspace(0, 10, 200)
for panel, group in zip(panels, ["boy", "girl"], strict=True):
    grid = {"age": ages, "sex": [group] * len(ages)}
    fitted = norm(model.predict(grid), model.predict(grid, parameter="sigma"))
    panel.plot(age[sex == group], weight[sex == group], ".", c="0.7", ms=3)
    for share in (0.97, 0.75, 0.5, 0.25, 0.03):
        panel.plot(ages, fitted.ppf(share), label=f"{share:.0%}")
    panel.set(title=group, xlabel="age in years")
panels[0].set_ylabel("weight in kg")
panels[0].legend(title="quantile", frameon=False)
figure.savefig(OUTPUT / "growth_quantiles.png")
plot.effects(bands, children)[0, 0].figure.savefig(OUTPUT / "growth_effects.png")

below = norm.cdf(weight, model.predict(children), model.predict(children, parameter="sigma"))
print(f"{np.mean((below > 0.03) & (below < 0.97)):.1%} of the children lie between 3% and 97%")
