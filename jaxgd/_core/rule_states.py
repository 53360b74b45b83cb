"""Find the parts of an optax rule's state."""

import jax

from jaxgd._core.trees import PyTree


def states_named(rule_state: PyTree, name: str) -> list[PyTree]:
    """The parts of a rule's state, however deeply nested, whose class has this name."""

    def matches(node: object) -> bool:
        return type(node).__name__ == name

    return [node for node in jax.tree.leaves(rule_state, is_leaf=matches) if matches(node)]


def same_structure(a: PyTree, b: PyTree) -> bool:
    structure: object = jax.tree.structure(a)
    return structure == jax.tree.structure(b)
