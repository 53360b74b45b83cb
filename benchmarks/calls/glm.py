"""GLMs of every family, their paths and their estimators."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxgd
from benchmarks.calls import data
from benchmarks.calls.case import Case, Contest, close, from_module
from benchmarks.calls.r import in_r
from benchmarks.harness import Peer
from jaxgd import families, glm

NEWTON = {"solver": "newton-cholesky", "tol": 1e-8}


# Each of these makes a function of X and y, whose peer returns the slopes.


def _sklearn(name, **options):
    def fit(X, y, module):
        slopes = getattr(module, name)(**options).fit(X, y).coef_
        return slopes - slopes[0] if len(np.atleast_2d(slopes)) > 1 else slopes

    return lambda X, y: from_module("sklearn.linear_model", partial(fit, X, y))


def _glum(**options):
    def fit(X, y, glum):
        return glum.GeneralizedLinearRegressor(gradient_tol=1e-7, **options).fit(X, y).coef_

    return lambda X, y: from_module("glum", partial(fit, X, y))


def _scipy(loss_and_slope):
    """L-BFGS-B on a loss of the residuals, which is written in NumPy with its derivative."""

    def objective(b, X, y):
        loss, slope = loss_and_slope(X @ b[1:] + b[0] - y)
        return loss.mean(), np.append(slope.sum(), slope @ X) / len(y)

    def fit(X, y):
        x0 = np.zeros(X.shape[1] + 1)
        return optimize.minimize(objective, x0, (X, y), "L-BFGS-B", True, tol=1e-12).x[1:]

    return lambda X, y: Peer("scipy", partial(fit, X, y))


def _r(package, call):
    return lambda X, y: in_r(package, call, "coef(fit)", X=X, y=y)


def _negative_binomial(X, y):
    def fit(sm):
        return sm.NegativeBinomial(y, sm.add_constant(X)).fit(disp=False).params[1:-1]

    return from_module("statsmodels.api", fit)


def _huber(r):
    slope = np.clip(r, -1, 1)
    return slope * (r - slope / 2), slope


def _expectile(r):
    slope = np.where(r < 0, 0.8, 0.2) * r
    return slope * r / 2, slope


def _soft_absolute(r):
    root = np.sqrt(1 + r**2)
    return root, r / root


SOFT_ABSOLUTE = families.Custom(lambda y, f: jnp.sqrt(1 + (y - f) ** 2))
_LOGISTIC = _sklearn("LogisticRegression", C=np.inf, **NEWTON)
_COXPH = _r("survival", "coxph(Surv(y[, 1], y[, 2]) ~ X, ties = 'breslow')")
_EFRON = _r("survival", "coxph(Surv(y[, 1], y[, 2], y[, 3]) ~ X)")

# The family, the kind of response, the peer, and the smaller number of rows.
_FITS = {
    "Gaussian": ("gaussian", "normal", _sklearn("Ridge", alpha=1e-9), 20_000),
    "Binomial": ("binomial", "binary", _LOGISTIC, 20_000),
    "Poisson": ("poisson", "counts", _sklearn("PoissonRegressor", alpha=0, **NEWTON), 20_000),
    "Gamma": ("gamma", "positive", _sklearn("GammaRegressor", alpha=0, **NEWTON), 20_000),
    "Tweedie": ("tweedie", "claims", _glum(family="tweedie (1.5)", link="log"), 20_000),
    "NegativeBinomial": ("negative_binomial", "wide counts", _negative_binomial, 5000),
    "Huber": (families.Huber(1.0), "outliers", _scipy(_huber), 20_000),
    "Huber estimated": ("huber", "outliers", None, 20_000),
    "Expectile": (families.Expectile(0.8), "normal", _scipy(_expectile), 20_000),
    "Custom": (SOFT_ABSOLUTE, "outliers", _scipy(_soft_absolute), 20_000),
    "Multinomial": ("multinomial", "classes", _LOGISTIC, 5000),
    "Ordinal": ("ordinal", "grades", _r("MASS", "polr(factor(y) ~ X)"), 2000),
    "Cox": ("cox", "survival", _COXPH, 5000),
    "Cox late entry": (families.Cox("efron"), "late entry", _EFRON, 5000),
}


def fitted(family, response, peer, rows, **options):
    X, y = data.regression(rows, response)
    return Contest(
        partial(glm.fit, X, y, family=family, **options),
        peer and peer(X, y),
        lambda model, theirs: close(model.slopes, theirs, 2e-3),
    )


def clustered(rows):
    (X, y), groups = data.regression(rows, "counts"), np.arange(rows) // 10

    def theirs(sm):
        model = sm.Poisson(y, sm.add_constant(X))
        return model.fit(disp=False, cov_type="cluster", cov_kwds={"groups": groups}).bse

    return Contest(
        lambda: list(glm.fit(X, y, family="poisson", groups=groups).standard_errors.values()),
        from_module("statsmodels.api", theirs),
        close,
    )


def _glmnet_family(family):
    return f"family = '{family}'" + (", cox.ties = 'breslow'" if family == "cox" else "")


_GLMNET_Y = "if (is.matrix(y)) y <- survival::Surv(y[, 1], y[, 2])"


def path(family, response, rows):
    """The default path. glmnet ends its own early, so the two are compared where it does."""
    X, y = data.regression(rows, response)
    ours = partial(glm.path, X, y, family=family)
    if family not in ("gaussian", "binomial", "poisson", "multinomial", "cox"):
        return Contest(ours)
    betas = "fit$beta" if family == "multinomial" else "list(fit$beta)"
    answer = f"length(fit$lambda), sapply({betas}, function(beta) beta[, ncol(beta)])"
    return Contest(
        ours,
        in_r("glmnet", f"glmnet(X, y, {_glmnet_family(family)})", answer, _GLMNET_Y, X=X, y=y),
        lambda path, theirs: close(path.slopes[int(theirs[0]) - 1], theirs[1:], 0.03),
    )


def cross_validated(family, response, rows):
    (X, y), folds = data.regression(rows, response), 1 + np.arange(rows) % 10
    call = f"cv.glmnet(X, y, foldid = folds, {_glmnet_family(family)})"
    answer = "as.vector(coef(fit, s = 'lambda.min'))[-1]"
    return Contest(
        partial(glm.cross_validate, X, y, folds, family=family),
        in_r("glmnet", call, answer, X=X, y=y, folds=folds),
        lambda found, theirs: close(found.best.slopes, theirs, 0.05),
    )


def between_penalties(rows):
    X, y = data.regression(rows, "binary")
    return Contest(partial(glm.path(X, y, family="binomial", penalties=10).at, 0.005))


def _beside_statsmodels(ours, theirs, X, y):
    """`ours(model)` beside `theirs(result)`, for logistic regressions that are already fitted."""
    model = glm.fit(X, y, family="binomial")
    fit = from_module("statsmodels.api", lambda sm: sm.Logit(y, sm.add_constant(X)).fit(disp=False))
    peer = Peer(fit.name, fit.run and partial(theirs, fit.run()))
    return Contest(partial(ours, model), peer, close)


def predicted(ours, theirs, rows):
    X, _ = data.regression(rows, "binary")
    with_ones = np.column_stack([np.ones(rows), X])
    return _beside_statsmodels(
        lambda model: ours(model, X),
        lambda result: theirs(result, with_ones),
        *data.regression(1000, "binary"),
    )


def summarised(columns):
    return _beside_statsmodels(
        lambda model: (model.summary(), list(model.coef_intervals().values()))[1],
        lambda result: (str(result.summary()), result.conf_int())[1],
        *data.regression(3000, "binary", columns),
    )


def effect(rows):
    model = glm.fit(*data.regression(1000))
    return Contest(partial(model.effect, "x0", np.linspace(-1, 1, rows)))


def survival_curves(rows):
    (X, y), new = data.regression(2000, "survival"), data.regression(rows)[0]
    model, times = glm.fit(X, y, family="cox"), np.arange(10.0, 510, 10)
    setup = "model <- coxph(Surv(y[, 1], y[, 2]) ~ ., data.frame(X), ties = 'breslow')"
    call = "summary(survfit(model, data.frame(new), se.fit = FALSE), times = times)"
    peer = in_r("survival", call, "fit$surv", setup, X=X, y=y, new=new, times=times)
    return Contest(partial(model.survival, new, times), peer, close)


def estimator(ours, theirs, response, rows):
    """A fit and a prediction by two estimators, each given as its name and its options."""
    X, y = data.regression(rows, response)

    def predict(name, options, module):
        fitted = getattr(module, name)(**options).fit(X, y)
        return fitted.predict_proba(X) if response == "binary" else fitted.predict(X)

    peer = from_module("sklearn.linear_model", partial(predict, *theirs))
    return Contest(partial(predict, *ours, jaxgd.estimators), peer, partial(close, share=0.05))


_PATHS = {
    "Gaussian": ("gaussian", "normal", 20_000),
    "Binomial": ("binomial", "binary", 5000),
    "Poisson": ("poisson", "counts", 5000),
    "Multinomial": ("multinomial", "classes", 1000),
    "Cox": ("cox", "survival", 2000),
    "Gamma": ("gamma", "positive", 2000),
    "Tweedie": ("tweedie", "claims", 2000),
    "NegativeBinomial": ("negative_binomial", "wide counts", 2000),
    "Huber": ("huber", "outliers", 2000),
    "Ordinal": ("ordinal", "grades", 2000),
}
_PREDICTIONS = {
    "GLM.predict": (lambda model, X: model.predict(X), lambda result, X: result.predict(X)),
    "GLM.interval": (
        lambda model, X: model.interval(X),
        lambda result, X: result.get_prediction(X).conf_int().T,
    ),
}
_RIDGE_CV = {"Cs": 20, "cv": 5, "scoring": "neg_log_loss", "l1_ratios": [0]}
_ESTIMATORS = [
    (("GLMRegressor", {"l1": 0.01}), ("Lasso", {"alpha": 0.01}), "normal", 20_000),
    (("GLMClassifier", {}), ("LogisticRegression", {"C": np.inf}), "binary", 20_000),
    (("GLMRegressorCV", {"cv": 5}), ("LassoCV", {"cv": 5}), "normal", 10_000),
    (
        ("GLMClassifierCV", {"penalties": 20, "cv": 5, "l1_ratio": 0}),
        ("LogisticRegressionCV", _RIDGE_CV),
        "binary",
        2000,
    ),
]
_LASSO = partial(
    fitted, "poisson", "counts", _glum(family="poisson", alpha=0.01, l1_ratio=1), l1=0.01
)
_SAG = _sklearn("LogisticRegression", C=np.inf, solver="sag", random_state=0)
_STOCHASTIC = partial(fitted, "binomial", "binary", _SAG, method="stochastic")

CASES = [
    *(
        Case(f"glm.fit families.{name}", rows, "rows", partial(fitted, *given))
        for name, (*given, rows) in _FITS.items()
    ),
    Case("glm.fit lasso", 20_000, "rows", _LASSO),
    Case("glm.fit stochastic", 20_000, "rows", _STOCHASTIC),
    Case("glm.fit groups", 10_000, "rows", clustered),
    *(
        Case(f"glm.path families.{name}", rows, "rows", partial(path, *given))
        for name, (*given, rows) in _PATHS.items()
    ),
    Case("Path.at", 10_000, "rows", between_penalties),
    Case(
        "glm.cross_validate gaussian", 5000, "rows", partial(cross_validated, "gaussian", "normal")
    ),
    Case(
        "glm.cross_validate binomial", 2000, "rows", partial(cross_validated, "binomial", "binary")
    ),
    *(Case(name, 50_000, "rows", partial(predicted, *x)) for name, x in _PREDICTIONS.items()),
    Case("GLM.summary GLM.coef_intervals", 10, "columns", summarised),
    Case("GLM.effect", 100_000, "rows", effect),
    Case("GLM.survival", 500, "rows", survival_curves),
    *(
        Case(f"estimators.{ours[0]}", rows, "rows", partial(estimator, ours, theirs, response))
        for ours, theirs, response, rows in _ESTIMATORS
    ),
]
