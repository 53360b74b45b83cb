"""`jaxgd.minimize`: descent on the whole objective."""

from collections.abc import Callable, Sequence

import optax

from jaxgd._core import checks
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree
from jaxgd._minimize.base import CompositeProblem, Goal, Method
from jaxgd._minimize.batch_call import Options, Start, Task, checked, solve
from jaxgd._minimize.constraints import Constraint, as_list, stage_constraints
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.host import for_line_search
from jaxgd._minimize.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd._minimize.methods.proximal import Proximal
from jaxgd._minimize.methods.quasi_newton import QuasiNewton
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd._minimize.methods.staged_rule import stage_rule
from jaxgd._minimize.problem import stage_problem
from jaxgd.penalties import Custom, ElasticNet, GroupL1
from jaxgd.stop import Stop


def minimize(
    fun: Callable[..., PyTree],
    x0: PyTree,
    rule: optax.GradientTransformation | None = None,
    *,
    args: tuple[object, ...] = (),
    max_steps: int = 10_000,
    tol: float | None = None,
    stop: Stop | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    constraints: Constraint | Sequence[Constraint] | None = None,
    penalty: ElasticNet | GroupL1 | Custom | None = None,
    has_aux: bool = False,
    adjoint: str = "auto",
    rule_state: PyTree = None,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], object] | None = None,
    log: Callable[[int, dict[str, float]], object] | None = None,
) -> Result:
    """Find a minimum of `fun`, starting from `x0`. Works under `jit`, `vmap` and `grad`.

    Args:
        fun: `fun(params, *args)`, a real scalar, or `(scalar, aux)` with `has_aux`. It need not
            have a second derivative. A new callback in it compiles nothing, unless that is inside
            a custom derivative rule.
        x0: The start, any pytree. Its floating and complex leaves are optimised, and set the
            precision. A start outside `bounds` is moved on to them. One that is split along an
            explicit axis of a mesh is gathered, unless the run has a rule and a numeric `tol`.
        rule: Any optax `GradientTransformation`. `None` needs no tuning: it is BFGS, or FISTA for
            a penalty that is not smooth, and never returns a point worse than `x0`. A schedule-free
            rule reports its evaluation point, which costs a second gradient a step.
        args: Further arguments of `fun`.
        max_steps: The most steps to take.
        tol: `None` is as near to a minimum as the precision allows, in any units. A number bounds
            the largest entry of the gradient (projected or proximal). 0 takes all `max_steps`.
        stop: A further reason to end, from `jaxgd.stop`.
        bounds: `(lower, upper)`, each a scalar, `None` or a tree like `x0`. `fun` is never
            evaluated outside them, and equal sides fix a parameter.
        constraints: A `Constraint`, or a list of them. The start need not meet them, and the
            result has their `violation`, `worst_constraint` and `multipliers`. A numeric `tol` then
            bounds the Lagrangian's gradient and the violation.
        penalty: From `jaxgd.penalties`. The result's value includes it.
        has_aux: `fun` returns `(value, aux)`. The scalars of `aux` go into `history.metrics`.
        adjoint: How derivatives pass the call: `"implicit"` (at the minimum; NaN if it was not
            reached) or `"unrolled"` (through the steps). `"auto"` unrolls only if `tol=0`.
            Implicit derivatives are zero in `x0`, and do not reach the history.
        rule_state: An earlier result's `rule_state`, to go on from its `params`.
        record_every: Steps between records; `None` keeps at most about 10,000, evenly spaced.
            A history that cannot fit in memory is refused before the first step.
        record_params: Keep the parameters in each record.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        callback: Gets the `Result` so far about four times a second, or at each record if
            `record_every` is given. Returning `True` stops the run.
        log: `log(step, scalars)` gets a flat dict of floats for each record after the start:
            `loss`, `grad_norm`, `evaluations`, `seconds`, each metric, and each scalar of
            `optax.inject_hyperparams`.

    Returns:
        A `Result`. An ordinary call that falls short also gives a `ConvergenceWarning`. Its
        `evaluations` count gradients, a line search's trial points and Hessian products.

    Raises:
        Interrupted: On Ctrl-C. Its `result` holds the run so far, as does that of any other
            exception that ends a run. An error of `fun` at a trial point only counts as NaN.
            Ctrl-C waits for an optimality test to end if the arrays lie on a mesh or off the
            default device, or after many tests of a cheap objective.
    """
    options = Options(
        args=args,
        max_steps=max_steps,
        tol=tol,
        stop=stop,
        adjoint=adjoint,
        rule_state=rule_state,
        record_every=record_every,
        record_params=record_params,
        progress=progress,
        callback=callback,
        log=log,
    )
    task = minimize_task(
        fun,
        rule,
        checked(options),
        bounds=bounds,
        constraints=constraints,
        penalty=penalty,
        has_aux=has_aux,
    )
    return solve(x0, task)


def minimize_task(
    fun: Callable[..., PyTree],
    rule: optax.GradientTransformation | None,
    options: Options,
    *,
    bounds: tuple[PyTree, PyTree] | None,
    constraints: Constraint | Sequence[Constraint] | None,
    penalty: ElasticNet | GroupL1 | Custom | None,
    has_aux: bool,
) -> Task:
    """Check the arguments of `minimize`, and say how to make its method."""
    checks.function("fun", fun)
    if rule is not None:
        checks.rule(rule)
    all_constraints = () if constraints is None else as_list(constraints)

    def method_for(start: Start) -> Method:
        layout, params, given, goal = start
        problem = stage_problem(
            lambda tree: fun(tree, *given),
            layout,
            params,
            has_aux=has_aux,
            bounds=bounds,
            penalty=penalty,
            derivatives=2 if rule is None or goal is Goal.PRECISION else 1,
        )
        if not all_constraints:
            return _method_for(rule, problem, params, goal)
        if rule is not None or goal is Goal.BUDGET:
            raise ValueError(
                "constraints need rounds that each end at a minimum, so they cannot be used with "
                "a rule or with tol=0. Leave both as None."
            )
        dtype = Flat(problem, params).dtype
        staged = stage_constraints(all_constraints, given, layout, params, dtype)
        return AugmentedLagrangian(problem, staged, goal)

    suspects = {f"constraints[{i}] at x0": each.g for i, each in enumerate(all_constraints)}
    return Task(method_for, options, suspects, has_rule=rule is not None)


def _method_for(
    rule: optax.GradientTransformation | None, problem: CompositeProblem, params: PyTree, goal: Goal
) -> Method:
    """The method for a problem without general constraints."""
    if rule is None:
        return QuasiNewton(problem, goal) if problem.penalty is None else Proximal(problem, goal)
    if problem.penalty is not None:
        raise ValueError(
            "this penalty is not smooth, so it cannot be used with a rule: a prox after momentum "
            "or Adam converges to a wrong point. Leave rule as None."
        )
    return RuleMethod(problem, stage_rule(rule, for_line_search(problem), params), goal)
