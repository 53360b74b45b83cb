"""Componentwise boosting of body fat on three measurements, beside the known answers.

The references are from H. A. Laureano's R tutorial "Gradient descent: exemplos" (2016) and from
R's mboost 2.9-11. data/README.md credits the data.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from jaxgd import boosting, plot

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "output"
OUTPUT.mkdir(exist_ok=True)


def show(label, found, reference):
    print(f"  {label:26}{found:<18.10g}reference {reference}")


def save(name, ax):
    ax.figure.savefig(OUTPUT / name)
    plt.close(ax.figure)


data = np.genfromtxt(HERE / "data" / "bodyfat.csv", delimiter=",", names=True)
X = {name: data[name] for name in ("hipcirc", "kneebreadth", "anthro3a")}
y = data["DEXfat"]

print("6. Body fat, 100 steps at rate 0.1")
model = boosting.fit(X, y, steps=100, rate=0.1)
show("intercept", model.intercept, -75.2073365335)
show("hipcirc", model.coef["hipcirc"], 0.5114861056)
show("kneebreadth", model.coef["kneebreadth"], 1.9005385992)
show("anthro3a", model.coef["anthro3a"], 8.9071301084)

print("   Corrected AIC")
aic = boosting.aic(model, X, y)
show("best step", aic.best_steps, 48)
show("AIC there", aic.values[aic.best_steps - 1], 3.554748733)
show("df there", aic.df[aic.best_steps - 1], 1.773303419)
show("AIC at step 100", aic.values[-1], 3.566315822)
show("df at step 100", aic.df[-1], 2.240563235)

print("   1,000 steps reach least squares")
limit = boosting.fit(X, y, steps=1000)
show("intercept", limit.intercept, -75.2347840)
for name, reference in zip(X, (0.5115264, 1.9019904, 8.9096375), strict=True):
    show(name, limit.coef[name], reference)

save("bodyfat_paths.png", plot.coef_path(model))
save("bodyfat_paths_with_intercept.png", plot.coef_path(model, intercept=True, standardize=False))
save("bodyfat_aic.png", plot.selection(aic))
print(f"Pictures are in {OUTPUT}")
