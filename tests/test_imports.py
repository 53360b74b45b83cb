"""The package's structure, beyond the layers that import-linter holds."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
JAX_INSIDES = re.compile(r"jax\.(extend|core|_src|interpreters)\b")
JAXPR_FIELDS = {"eqns", "invars", "outvars", "constvars"}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(x): ast.parse(x.read_text("utf-8")) for x in (ROOT / "jaxgd").rglob("*.py")}


def imported_names(tree):
    """Every dotted name that a module imports, inside functions and for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{x.name}" for x in node.names)


def imported_modules(tree):
    names = (x if x in MODULES else x.rpartition(".")[0] for x in imported_names(tree))
    return {x for x in names if x in MODULES}


def uses_of_jax_insides(tree):
    attributes = [x for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
    names = {*imported_names(tree), *map(ast.unparse, attributes)}
    return {*filter(JAX_INSIDES.match, names), *(JAXPR_FIELDS & {x.attr for x in attributes})}


IMPORTS = {name: imported_modules(tree) for name, tree in MODULES.items()}


def is_in(module, package):
    return f"{module}.".startswith(f"{package}.")


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter(IMPORTS).static_order()  # its error lists a circle
    assert set(order) == set(MODULES)


@pytest.mark.parametrize("one, other", [("_train", "_minimize"), ("_minimize", "_train")])
def test_train_and_minimize_do_not_import_each_other(one, other):
    imported = {x for name in MODULES if is_in(name, f"jaxgd.{one}") for x in IMPORTS[name]}
    assert imported and not [x for x in imported if is_in(x, f"jaxgd.{other}")]


def test_only_the_jax_folder_leans_on_the_insides_of_jax():
    users = {name: found for name, tree in MODULES.items() if (found := uses_of_jax_insides(tree))}
    del users["jaxgd._core.tracers"]
    assert {name: found for name, found in users.items() if not is_in(name, "jaxgd._jax")} == {}


@pytest.mark.parametrize(
    "code",
    ["from jax import core", "import jax._src.api", "jax.interpreters.ad.Zero", "len(traced.eqns)"],
)
def test_each_way_to_those_insides_is_noticed(code):
    assert uses_of_jax_insides(ast.parse(code))
