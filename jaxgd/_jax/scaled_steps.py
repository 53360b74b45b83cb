"""Recognise a program that ends by adding a scaled direction to its inputs."""

from jaxgd._jax.jaxprs import Atom, Jaxpr, Literal, Var


def ends_in_scaled_step(jaxpr: Jaxpr, count: int, rate_output: int) -> bool:
    """Whether each of the first `count` outputs is its own input plus `rate * something`.

    `rate` is the output at the index `rate_output`. Casts are passed over.
    """
    makers = {out: equation for equation in jaxpr.eqns for out in equation.outvars}

    def operands(variable: Var | None, name: str) -> list[Var | None]:
        maker = None if variable is None else makers.get(variable)
        if maker is None or maker.primitive.name != name:
            return []
        return [before_casts(x) for x in maker.invars if not isinstance(x, Literal)]

    def before_casts(atom: Atom) -> Var | None:
        if isinstance(atom, Literal):
            return None
        return next(iter(operands(atom, "convert_element_type")), atom)

    outputs = [before_casts(x) for x in jaxpr.outvars]
    for old, new in zip(jaxpr.invars[:count], outputs, strict=False):
        terms = operands(new, "add")
        is_scaled = any(outputs[rate_output] in operands(term, "mul") for term in terms)
        if old not in terms or not is_scaled:
            return False
    return True
