"""Every picture, drawn to pixels. They have no peers, so only their growth is judged."""

from functools import cache, partial

import numpy as np
import optax

import jaxgd
from benchmarks.calls import data, minimize, studies
from benchmarks.calls.case import Case, Contest, new_folder
from jaxgd import boosting, glm


def _axes():
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    return FigureCanvasAgg(Figure()).figure.add_subplot()


def drawn(name, make_arguments, size):
    function, arguments = getattr(jaxgd.plot, name), make_arguments(size)

    def ours():
        ax = _axes()
        function(*arguments, ax=ax)
        ax.figure.canvas.draw()

    return Contest(ours)


def animated(frames):
    result, file = _descent(1000), new_folder() / "path.gif"

    def ours():
        animation = jaxgd.plot.animate(result, minimize.valleys, frames=frames, ax=_axes())
        animation.save(file, writer="pillow", dpi=40)

    return Contest(ours)


@cache
def _descent(steps):
    given = {"tol": 0, "max_steps": steps, "record_every": 1, "record_params": True}
    return jaxgd.minimize(minimize.valleys, np.array([-1.2, 1.0]), optax.sgd(1e-4), **given)


@cache
def _fit(rows):
    t, y = data.decay(rows)
    fit = jaxgd.least_squares(minimize.residuals, np.ones(3), args=(t, y), record_params=True)
    return fit, minimize.curve, t, y


def _boosted(steps):
    return [boosting.fit(*data.regression(2000), steps=steps)]


def _additive(rows):
    X, y = data.additive(rows)
    return boosting.fit(X, y, steps=100, learners=boosting.spline()), X, "u"


def _lasso(columns):
    return [glm.path(*data.regression(1000, columns=columns))]


CASES = [
    Case("plot.history", 10_000, "steps", partial(drawn, "history", lambda n: [_descent(n)])),
    Case("plot.params", 10_000, "steps", partial(drawn, "params", lambda n: [_descent(n)])),
    Case(
        "plot.contour",
        10_000,
        "steps",
        partial(drawn, "contour", lambda n: [_descent(n), minimize.valleys]),
    ),
    Case("plot.animate", 2, "frames", animated),
    Case("plot.fits", 20_000, "rows", partial(drawn, "fits", _fit)),
    Case("plot.curve", 20_000, "rows", partial(drawn, "curve", _fit)),
    Case("plot.study", 20, "settings", partial(drawn, "study", lambda n: [studies.study(n)])),
    Case("plot.profile", 20, "settings", partial(drawn, "profile", lambda n: [studies.report(n)])),
    Case("plot.coef_path boosted", 1000, "steps", partial(drawn, "coef_path", _boosted)),
    Case("plot.coef_path lasso", 30, "columns", partial(drawn, "coef_path", _lasso)),
    Case("plot.selection", 1000, "steps", partial(drawn, "selection", _boosted)),
    Case("plot.importance", 1000, "steps", partial(drawn, "importance", _boosted)),
    Case("plot.effects", 20_000, "rows", partial(drawn, "effects", _additive)),
]
