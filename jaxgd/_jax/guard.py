"""The error for a release of JAX whose insides are not what jaxgd relies on."""

import jax


def require_of_jax(holds: bool, fact: str, risk: str) -> None:
    """Raise unless `holds`, where to go on could give a wrong answer in silence.

    Args:
        holds: The outcome of a check on the JAX that is installed.
        fact: What was checked, worded to follow "jaxgd could not".
        risk: What could go wrong, worded to follow "Without that,".
    """
    if not holds:
        raise RuntimeError(
            f"jaxgd could not {fact} in JAX {jax.__version__}. Without that, {risk}. "
            "Upgrade jaxgd, or install an earlier JAX."
        )
