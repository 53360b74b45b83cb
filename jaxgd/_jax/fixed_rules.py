"""Custom derivative rules that read nothing but what the function's own jaxpr shows.

Any other rule is Python code that may have changed since the last call, and must be traced again.
"""

from pathlib import Path

import jax

from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, all_equations

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

_JAX = Path(jax.__file__).parent
_MATHEMATICS = tuple(
    str(_JAX / "_src" / part) for part in ("nn", "numpy", "lax/other.py", "scipy/special.py")
)
# Those of diffrax's solvers: first by the rule's file, then by the function that applies it.
_FILES = ("equinox/internal/_nextafter.py", "lineax/_norm.py")
_APPLIERS = (
    "equinox/_ad.py:nondifferentiable",
    "equinox/_errors.py:branched_error_if_impl",
    "equinox/internal/_loop/checkpointed.py:checkpointed_while_loop",
)


def name_of_mathematical_rule(equation: JaxprEqn) -> str | None:
    """The name of a rule of JAX's own, such as that of `logaddexp`. It holds no callback."""
    if "jvp_jaxpr_fun" not in equation.params:
        return None
    rule = equation.params["jvp_jaxpr_fun"].debug_info
    return rule.func_name if (rule.func_filename or "").startswith(_MATHEMATICS) else None


def names_of_fixed_rules(jaxpr: Jaxpr) -> tuple[str, ...] | None:
    """A name for each custom rule of `jaxpr`, or `None` unless all of them are fixed."""
    names = []
    for equation in all_equations(jaxpr):
        if equation.primitive.name in CUSTOM_DERIVATIVES:
            if (name := name_of_mathematical_rule(equation) or _library_rule(equation)) is None:
                return None
            names.append(name)
    return tuple(names)


def _library_rule(equation: JaxprEqn) -> str | None:
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params.get("bwd")
    info, traceback = getattr(rule, "debug_info", None), equation.source_info.traceback
    file = Path(getattr(info, "func_filename", None) or "").as_posix()
    if file.endswith(_FILES):
        return str(info.func_src_info)  # type: ignore[union-attr]
    if not file.endswith("equinox/_ad.py") or traceback is None:
        return None
    # Equinox wraps each rule in the same function, so only the frame outside it tells them apart.
    for code in traceback.raw_frames()[0]:
        place = f"{Path(code.co_filename).as_posix()}:{code.co_name}"
        if not (Path(code.co_filename).is_relative_to(_JAX) or place.endswith("_ad.py:__call__")):
            return place if place.endswith(_APPLIERS) else None
    return None
