"""`minimize`, `least_squares` and what plugs into them. The peers get jitted derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import jaxgd
from benchmarks.calls import data
from benchmarks.calls.case import Case, Contest, close, from_module
from benchmarks.harness import Peer
from jaxgd import penalties, rules, stop

STEPS = 200


def logistic(w, X, y):
    f = X @ w
    return jnp.mean(jnp.logaddexp(0, f) - y * f)


def valleys(x):
    return jnp.sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)


def curve(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def residuals(p, t, y):
    return curve(p, t) - y


def _in_float64(fun, *args):
    """`fun` jitted, from NumPy to NumPy, with `args` already on the device."""
    jitted = jax.jit(fun)
    with jax.enable_x64():
        args = jax.device_put(args)

    def call(x):
        with jax.enable_x64():
            return jax.device_get(jitted(x, *args))

    return call


def _lbfgsb(fun, x0, *args, bounds=None):
    both = _in_float64(jax.value_and_grad(fun), *args)
    options = {"ftol": 1e-14, "gtol": 1e-8}  # by default it stops some digits before jaxgd does
    given = {"jac": True, "method": "L-BFGS-B", "bounds": bounds, "options": options}
    return Peer("scipy", lambda: optimize.minimize(both, x0, **given).x)


def _same_params(result, theirs):
    return close(result.params, theirs, 1e-3)


def many_rows(rows, tol=None):
    args, x0 = data.regression(rows, "binary"), np.zeros(data.COLUMNS)
    ours = partial(jaxgd.minimize, logistic, x0, args=args, tol=tol)
    return Contest(ours, _lbfgsb(logistic, x0, *args), _same_params)


def many_parameters(count, upper=None):
    x0 = np.random.default_rng(0).uniform(-1, 0.5, 2 * (count // 2))
    ours = partial(jaxgd.minimize, valleys, x0, bounds=upper and (-2, upper))
    peer = _lbfgsb(valleys, x0, bounds=upper and optimize.Bounds(-2, upper))
    return Contest(ours, peer, _same_params)


def constrained(count):
    """The distribution of the highest entropy that has a given mean and mean square."""
    x0, powers = np.full(count, 1 / count), np.linspace(0, 1, count) ** np.arange(3)[:, None]
    moments = np.array([1, 0.4, 0.22])

    def objective(p):
        return jnp.sum(p * jnp.log(p))

    ours = jaxgd.Constraint(lambda p: powers @ p, moments, moments)
    theirs = optimize.LinearConstraint(powers, moments, moments)
    both = _in_float64(jax.value_and_grad(objective))
    given = {"jac": True, "method": "SLSQP", "bounds": optimize.Bounds(1e-9), "tol": 1e-12}
    return Contest(
        partial(jaxgd.minimize, objective, x0, bounds=(1e-9, None), constraints=ours),
        Peer("scipy", lambda: optimize.minimize(both, x0, constraints=theirs, **given).x),
        _same_params,
    )


def with_rule(rule, rows, steps=STEPS):
    """A fixed number of steps, beside the same rule in a scan that also keeps the curve."""
    args, x0 = data.regression(rows, "binary"), np.zeros(data.COLUMNS)
    extended = optax.with_extra_args_support(rule)

    def scan(x0, X, y):
        def step(carry, _):
            x, state = carry
            objective = partial(logistic, X=X, y=y)
            value, grad = jax.value_and_grad(objective)(x)
            extra = {"value": value, "grad": grad, "value_fn": objective}
            updates, state = extended.update(grad, state, x, **extra)
            return (x + updates, state), value

        (x, _), curve = jax.lax.scan(step, (x0, rule.init(x0)), length=steps)
        return x, curve

    return Contest(
        partial(jaxgd.minimize, logistic, x0, rule, args=args, tol=0, max_steps=steps),
        Peer("optax scan", partial(_in_float64(scan, *args), x0)),
        lambda result, theirs: _same_params(result, theirs[0]),
    )


def with_stop(rule, count):
    """Descent on a bowl, which each of the stop rules ends after some hundreds of steps."""
    x0, descent = np.linspace(0, 1, count), optax.sgd(0.01 * count)
    return Contest(lambda: jaxgd.minimize(lambda x: jnp.mean(x**2), x0, descent, tol=0, stop=rule))


def with_penalty(penalty, rows, tol=None):
    """A penalised logistic regression, beside JAXopt's FISTA with the same prox."""
    args, x0 = data.regression(rows, "binary"), np.zeros(data.COLUMNS)

    def fista(jaxopt):
        solver = jaxopt.ProximalGradient(logistic, lambda x, _, t: penalty.prox(x, t), tol=1e-8)
        return _in_float64(lambda x, X, y: solver.run(x, None, X, y).params, *args)

    maker = from_module("jaxopt", fista)
    peer = Peer(maker.name, maker.run and partial(maker.run(), x0))
    ours = partial(jaxgd.minimize, logistic, x0, args=args, penalty=penalty, tol=tol)
    return Contest(ours, peer, _same_params)


def _scipy_fit(residuals, *args, **options):
    """SciPy's `least_squares` as a function of the start."""
    fun, jacobian = _in_float64(residuals, *args), _in_float64(jax.jacfwd(residuals), *args)
    return lambda x0: optimize.least_squares(fun, x0, jacobian, **options)


def fitted(rows, loss="squared"):
    args, x0 = data.decay(rows), np.ones(3)
    options = {"method": "lm"} if loss == "squared" else {"loss": loss, "f_scale": 0.1}
    scale = {} if loss == "squared" else {"scale": 0.1}
    theirs = _scipy_fit(residuals, *args, **options)
    ours = partial(jaxgd.least_squares, residuals, x0, args=args, loss=loss, **scale)
    return Contest(ours, Peer("scipy", lambda: theirs(x0).x), _same_params)


def fitted_with_errors(rows):
    (t, y), x0 = data.decay(rows), np.ones(3)
    values, jacobian = _in_float64(curve, t), _in_float64(jax.jacfwd(curve), t)

    def ours():
        fit = jaxgd.least_squares(residuals, x0, args=(t, y))
        fit.summary()
        return fit.covariance

    def theirs():
        model, slopes = lambda _, *p: values(np.array(p)), lambda _, *p: jacobian(np.array(p))
        return optimize.curve_fit(model, t, y, x0, jac=slopes)[1]

    return Contest(ours, Peer("scipy", theirs), partial(close, share=1e-3))


def many_starts(starts):
    t = np.linspace(0, 4, 200)
    y = np.random.default_rng(0).normal(2 * np.sin(3 * t), 0.1)

    def wave(p, t, y):
        return p[0] * jnp.sin(p[1] * t) - y

    points = np.random.default_rng(0).uniform(0, 5, (starts, 2))
    points[0] = 1.0, 3.1
    fit = _scipy_fit(wave, t, y, bounds=(0, 5))
    given = {"args": (t, y), "bounds": (0, 5), "starts": starts, "solver": jaxgd.least_squares}
    return Contest(
        lambda: jaxgd.multistart(wave, points[0], **given).best,
        Peer("scipy", lambda: min(map(fit, points), key=lambda result: result.cost).x),
        _same_params,
    )


def _nll(p, t, y):
    return jnp.sum(jnp.log(p[3]) + 2.5 * jnp.log1p((residuals(p, t, y) / p[3]) ** 2 / 4))


def errors(read, by_minuit, rows):
    """`read` of the uncertainty at a known minimum, beside `by_minuit` of a `Minuit` put there."""
    args = data.decay(rows)
    result = jaxgd.minimize(_nll, np.array([2.5, 1.3, 0.5, 0.05]), args=args)
    value, grad = _in_float64(_nll, *args), _in_float64(jax.grad(_nll), *args)

    def theirs(iminuit):
        minuit = iminuit.Minuit(value, result.params, grad=grad)
        minuit.errordef = minuit.LIKELIHOOD
        return by_minuit(minuit)

    return Contest(
        lambda: read(jaxgd.uncertainty(_nll, result, args=args)),
        by_minuit and from_module("iminuit", theirs),
        partial(close, share=0.02),
    )


def _hesse(minuit):
    return np.array(minuit.hesse().errors)


def _profile_widths(errors):
    lower, upper = errors.intervals()
    return upper - lower


def _minos_widths(minuit):
    return [x.upper - x.lower for x in minuit.migrad().minos(cl=0.95).merrors.values()]


_RULES = {
    "adam": optax.adam(0.05),
    "rules.barzilai_borwein": rules.barzilai_borwein(),
    "rules.adaptive_descent": rules.adaptive_descent(),
    "rules.restarted_nesterov": rules.restarted_nesterov(0.5),
}
_STOPS = {
    "stop.value_change": stop.value_change(1e-9),
    "stop.param_change": stop.param_change(1e-5),
    "stop.value_below": stop.value_below(1e-7),
    "stop.Stop": stop.Stop(lambda before, after: after.params.max() < 1e-3),
}
_PENALTIES = {
    "penalties.l1": penalties.l1(0.005),
    "penalties.l2": penalties.l2(0.01),
    "penalties.elastic_net": penalties.elastic_net(0.005, 0.01),
    "penalties.group_l1": penalties.group_l1(0.01, np.arange(data.COLUMNS) // 4),
    "penalties.custom": penalties.custom(lambda x: 0.0, lambda x, step: jnp.maximum(x, 0)),
}
_ERRORS = {
    "uncertainty": (lambda errors: errors.standard_errors, _hesse),
    "Uncertainty.intervals": (_profile_widths, _minos_widths),
    "Uncertainty.of": (lambda errors: errors.of(lambda p: jnp.log(2) / p[1]), None),
    "Uncertainty.summary": (lambda errors: errors.summary(), None),
}

CASES = [
    Case("minimize logistic", 10_000, "rows", many_rows),
    # With `tol`, jaxgd stops as its peers do, at a small gradient, and proves no minimum.
    Case("minimize logistic tol", 10_000, "rows", partial(many_rows, tol=1e-8)),
    Case(
        "minimize penalties.l1 tol",
        5000,
        "rows",
        partial(with_penalty, penalties.l1(0.005), tol=1e-8),
    ),
    Case("minimize valleys", 2000, "parameters", many_parameters),
    Case("minimize few valleys", 20, "parameters", many_parameters),
    Case("minimize bounds", 2000, "parameters", partial(many_parameters, upper=0.8)),
    Case("minimize Constraint", 20, "parameters", constrained),
    *(Case(f"minimize {k}", 4000, "rows", partial(with_rule, x)) for k, x in _RULES.items()),
    *(
        Case(f"minimize {k}", 10_000, "parameters", partial(with_stop, x))
        for k, x in _STOPS.items()
    ),
    *(Case(f"minimize {k}", 5000, "rows", partial(with_penalty, x)) for k, x in _PENALTIES.items()),
    Case(
        "minimize rules.conjugate_gradient",
        10_000,
        "rows",
        partial(with_rule, rules.conjugate_gradient(), steps=15),
    ),
    Case("least_squares", 20_000, "rows", fitted),
    Case("least_squares huber", 20_000, "rows", partial(fitted, loss="huber")),
    Case("least_squares cauchy", 20_000, "rows", partial(fitted, loss="cauchy")),
    Case("least_squares Result.summary", 20_000, "rows", fitted_with_errors),
    Case("multistart", 10, "starts", many_starts),
    *(Case(name, 10_000, "rows", partial(errors, *x)) for name, x in _ERRORS.items()),
]
