"""From a data frame to a cross-validated additive model of body fat. It needs pandas.

data/README.md credits the data.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import jaxgd
from jaxgd import boosting, plot

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "output"
OUTPUT.mkdir(exist_ok=True)


def save(name, figure):
    figure.savefig(OUTPUT / name)
    plt.close(figure)


X = pd.read_csv(HERE / "data" / "bodyfat.csv")
y = X.pop("DEXfat")
learners = dict.fromkeys(X.columns, boosting.spline())

folds = boosting.cross_validate(X, y, folds=10, steps=300, learners=learners)
model = boosting.fit(X, y, steps=folds.best_steps, learners=learners)
stability = boosting.stability(X, y, q=3, cutoff=0.75, learners=learners)
print(folds, model, stability, sep="\n\n")

model.save(OUTPUT / "bodyfat.safetensors")
restored = jaxgd.load(OUTPUT / "bodyfat.safetensors")
print("\nFirst three rows, observed:", y[:3].to_numpy())
print("and fitted by the saved model:", restored.predict(X[:3]).round(2))

save("additive_folds.png", plot.selection(folds).figure)
save("additive_effects.png", plot.effects(model, X)[0].figure)
save("additive_importance.png", plot.importance(model).figure)
save("additive_stability.png", plot.selection(stability).figure)
print(f"Pictures are in {OUTPUT}")
