"""The manual and the examples run as they are written."""

import importlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxgd

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    """Each block, after the module that its fence names as needed, if it names one."""
    return re.findall(r"^```python ?(\S*)\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def imports(module):
    try:
        return not module or importlib.import_module(module)
    except (ImportError, AttributeError):  # each Flax suits only some releases of JAX
        return False


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_every_code_block_runs(page):
    namespace = {"__name__": "__main__"}
    for number, (needs, code) in enumerate(code_of(page), 1):
        if imports(needs):
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+|(?=#))#?([\w-]*)\)", page.read_text("utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    modules = [jaxgd, *(getattr(jaxgd, name) for name in jaxgd._SUBMODULES)]
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []
