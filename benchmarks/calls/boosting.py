"""Boosting with every family and learner, beside mboost."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.calls import data
from benchmarks.calls.case import Case, Contest, close
from benchmarks.calls.glm import SOFT_ABSOLUTE
from benchmarks.calls.r import in_r
from jaxgd import boosting, families
from jaxgd.boosting import categorical, linear, random, spline, surface

STEPS = 100  # mboost's default
_INTERCEPT = "X <- cbind('(Intercept)' = 1, X)"
_MODEL = f"{_INTERCEPT}; model <- glmboost(X, y)"


def _correlated(ours, theirs):
    """The default steps are Newton's and mboost's are not, so their fits are only alike."""
    return np.corrcoef(np.ravel(ours), theirs)[0, 1] > 0.8


def with_family(family, response, in_mboost, rows):
    X, y = data.regression(rows, response)
    call = f"glmboost(X, {in_mboost})"
    return Contest(
        partial(boosting.fit, X, y, family=family, steps=STEPS),
        in_mboost and in_r("mboost", call, "fitted(fit)", _INTERCEPT, X=X, y=y),
        lambda model, theirs: _correlated(model.predict(X, scale="link"), theirs),
    )


def with_learners(learners, formula, rows):
    X, y = data.additive(rows)
    used = {name: [] for name in X} | learners
    setup = "frame <- data.frame(y, u, v, z, g = factor(g))"
    return Contest(
        partial(boosting.fit, X, y, steps=STEPS, learners=used),
        in_r("mboost", f"gamboost(y ~ {formula}, frame)", "fitted(fit)", setup, y=y, **X),
        lambda model, theirs: close(model.predict(X), theirs, 0.05),
    )


def with_options(options, rows):
    return Contest(
        partial(boosting.fit, *data.regression(rows, "binary"), family="binomial", **options)
    )


def criterion(rows):
    X, y = data.regression(rows)
    model = boosting.fit(X, y, steps=STEPS)
    return Contest(
        lambda: boosting.aic(model, X, y).values,
        in_r("mboost", "AIC(model)", "attr(fit, 'AIC')", _MODEL, X=X, y=y),
        close,
    )


def classical_criterion(rows):
    X, y = data.regression(rows, "binary")
    return Contest(partial(boosting.aic, boosting.fit(X, y, family="binomial", steps=STEPS), X, y))


def cross_validated(rows):
    (X, y), labels = data.regression(rows), np.arange(rows) % 10
    call = "cvrisk(model, 1 * outer(labels, 0:9, '!='))"
    return Contest(
        lambda: boosting.cross_validate(X, y, labels).risk.mean(axis=0),
        in_r("mboost", call, "colMeans(fit)", _MODEL, X=X, y=y, labels=labels),
        lambda ours, theirs: close(ours / ours[0], theirs / theirs[0], 0.01),
    )


def stable(rows):
    X, y = data.regression(rows)
    call = "stabsel(model, q = 5, cutoff = 0.75, B = 10)"
    return Contest(
        partial(boosting.stability, X, y, q=5, pairs=10),
        in_r("mboost", call, "fit$max[-1]", _MODEL, X=X, y=y),
        lambda found, theirs: found.frequency["x0"] == theirs[0] == 1,
    )


def banded(rows):
    X, y = data.regression(rows)
    return Contest(
        lambda: boosting.bands(X, y, resamples=20, steps=STEPS).effect("x0", 1.0),
        in_r(
            "mboost", "confint(model, B = 20, B.mstop = 0)", "fit$confint['x0', ]", _MODEL, X=X, y=y
        ),
        partial(close, share=0.2),  # the resamples differ
    )


def predicted(read, call, rows):
    """`read(model, new rows)` beside that R code, for a model of two splines."""
    (X, y), (new, _) = data.additive(1000), data.additive(rows)
    X, new = (
        {name: 0.5 + scale * (x[name] - 0.5) for name in "uv"} for x, scale in [(X, 1), (new, 0.9)]
    )
    model = boosting.fit(X, y, steps=STEPS, learners=spline())
    setup = "model <- gamboost(y ~ bbs(u) + bbs(v)); new <- data.frame(u = new_u, v = new_v)"
    return Contest(
        partial(read, model, new),
        in_r("mboost", call, "fit", setup, y=y, new_u=new["u"], new_v=new["v"], **X),
        lambda ours, theirs: close(ours - ours.mean(), theirs - theirs.mean(), 0.01),
    )


def survival_curves(rows):
    model = boosting.fit(*data.regression(2000, "survival"), family="cox", steps=STEPS)
    return Contest(partial(model.survival, data.regression(rows)[0], np.arange(10.0, 510, 10)))


def path_read(steps):
    model = boosting.fit(*data.regression(2000), steps=steps)
    return Contest(lambda: (model.at(steps // 2).coef, model.importance()))


def estimator(name, response, in_mboost, rows):
    X, y = data.regression(rows, response)
    call = f"predict(glmboost(X, {in_mboost}), X)"
    estimator = getattr(jaxgd.estimators, name)(steps=STEPS)
    method = "decision_function" if response == "binary" else "predict"
    return Contest(
        lambda: getattr(estimator.fit(X, y), method)(X),
        in_r("mboost", call, "fit", _INTERCEPT, X=X, y=y),
        _correlated,
    )


def _student(y, mu, sigma):
    return jnp.log(sigma) + 2.5 * jnp.log1p(((y - mu) / sigma) ** 2 / 4)


_STUDENT = families.Distribution(_student, {"mu": "identity", "sigma": "log"})
_BINOMIAL = "factor(y), family = Binomial(type = 'glm')"
_CUSTOM = (
    "y, family = Family(function(y, f, w) (y - f) / sqrt(1 + (y - f)^2),"
    " function(y, f) sqrt(1 + (y - f)^2))"
)

# The family, the kind of response, the same in mboost, and the smaller number of rows.
_FAMILIES = {
    "Gaussian": ("gaussian", "normal", "y", 5000),
    "Binomial": ("binomial", "binary", _BINOMIAL, 3000),
    "Poisson": ("poisson", "counts", "y, family = Poisson()", 3000),
    "Gamma": ("gamma", "positive", "y, family = GammaReg()", 2000),
    "Tweedie": ("tweedie", "claims", None, 5000),
    "NegativeBinomial": ("negative_binomial", "wide counts", "y, family = NBinomial()", 500),
    "Huber": ("huber", "outliers", "y, family = Huber()", 5000),
    "Laplace": ("laplace", "outliers", "y, family = Laplace()", 5000),
    "Quantile": (families.Quantile(0.8), "normal", "y, family = QuantReg(0.8)", 5000),
    "Expectile": (families.Expectile(0.8), "normal", "y, family = ExpectReg(0.8)", 5000),
    "Custom": (SOFT_ABSOLUTE, "outliers", _CUSTOM, 5000),
    "Ordinal": ("ordinal", "grades", "ordered(y), family = PropOdds()", 200),
    "Cox": ("cox", "survival", "survival::Surv(y[, 1], y[, 2]), family = CoxPH()", 150),
    # mboost's Cox steps grow with the square of the rows, so larger tables are timed alone.
    "Cox large": ("cox", "survival", None, 5000),
    "Multinomial": ("multinomial", "classes", None, 3000),
    "Normal": ("normal", "spread", None, 3000),
    "ZeroInflatedPoisson": ("zero_inflated_poisson", "extra zeros", None, 3000),
    "Distribution": (_STUDENT, "spread", None, 3000),
}
_LEARNERS = {
    "boosting.linear by": ({"u": linear(by="z"), "v": linear()}, "bols(u, by = z) + bols(v)"),
    "boosting.categorical": ({"g": categorical(), "v": linear()}, "bols(g) + bols(v)"),
    "boosting.random": ({"g": random(), "v": linear()}, "brandom(g) + bols(v)"),
    "boosting.spline": ({"u": spline(), "v": spline()}, "bbs(u) + bbs(v)"),
    "boosting.spline by": ({"u": spline(by="z"), "v": spline()}, "bbs(u, by = z) + bbs(v)"),
    "boosting.spline cyclic": (
        {"u": spline(cyclic=(0, 1)), "v": spline()},
        "bbs(u, cyclic = TRUE, boundary.knots = 0:1) + bbs(v)",
    ),
    "boosting.spline monotone": (
        {"u": spline(), "v": spline(monotone="increasing")},
        "bbs(u) + bmono(v)",
    ),
    "boosting.surface": ({("u", "v"): surface(), "z": linear()}, "bspatial(u, v) + bols(z)"),
}
_OPTIONS = {"mandatory": {"mandatory": ["x0", "x1"], "steps": STEPS}, "default steps": {}}
_PREDICTIONS = {
    "BoostedModel.predict": (lambda model, X: model.predict(X), "predict(model, new)"),
    "BoostedModel.effect": (
        lambda model, X: model.effect("u", X["u"]),
        "predict(model, new, which = 1)",
    ),
}
_ESTIMATORS = {"BoostingRegressor": ("normal", "y"), "BoostingClassifier": ("binary", _BINOMIAL)}

CASES = [
    *(
        Case(f"boosting.fit families.{name}", rows, "rows", partial(with_family, *given))
        for name, (*given, rows) in _FAMILIES.items()
    ),
    *(Case(name, 3000, "rows", partial(with_learners, *x)) for name, x in _LEARNERS.items()),
    *(
        Case(f"boosting.fit {k}", 3000, "rows", partial(with_options, x))
        for k, x in _OPTIONS.items()
    ),
    Case("boosting.aic", 200, "rows", criterion),
    Case("boosting.aic binomial", 3000, "rows", classical_criterion),
    Case("boosting.cross_validate", 2000, "rows", cross_validated),
    Case("boosting.stability", 400, "rows", stable),
    Case("boosting.bands Bands.effect", 2000, "rows", banded),
    *(Case(name, 20_000, "rows", partial(predicted, *x)) for name, x in _PREDICTIONS.items()),
    Case("BoostedModel.survival", 10_000, "rows", survival_curves),
    Case("BoostedModel.at BoostedModel.importance", 1000, "steps", path_read),
    *(
        Case(f"estimators.{name}", 3000, "rows", partial(estimator, name, *x))
        for name, x in _ESTIMATORS.items()
    ),
]
