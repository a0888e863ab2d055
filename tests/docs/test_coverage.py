"""The manual leaves out no call or keyword, and its links lead somewhere."""

import importlib
import inspect
import pkgutil
import re

import pytest

import kvsieve
import kvsieve.compat
from support.manual import PAGES, ROOT

PEERS = [module.name for module in pkgutil.iter_modules(kvsieve.compat.__path__) if not module.name.startswith("_")]


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(path):
    """Those within the tree, each as a file and an anchor."""
    found = re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose(path))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in found]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_finds_its_file_and_section(page):
    assert [(to, at) for to, at in links(ROOT / page) if not to.exists() or (at and at not in anchors(to))] == []


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page for page in PAGES if page.startswith("docs/") and (ROOT / page).resolve() not in linked] == []


@pytest.mark.parametrize("module", [kvsieve, kvsieve.distributed], ids=lambda module: module.__name__)
def test_every_call_has_a_section_with_its_parameters_in_order(module):
    pages = ROOT.glob("docs/reference/*.md")
    text = "".join(prose(page) for page in pages if (page.stem == "distributed") == (module is kvsieve.distributed))
    sections = dict(re.findall(r"^#+ (\w+)\n(.*?)(?=^#|\Z)", text, re.DOTALL | re.MULTILINE))
    calls = {name: call for name in module.__all__ if inspect.isfunction(call := getattr(module, name))}
    assert calls and calls.keys() <= sections.keys()
    for name, call in calls.items():
        shown = re.search(rf"\b{name}\((.*?)\)", re.sub(r"=\(.*?\)", "", sections[name]))[1]  # without pairs
        assert re.findall(r"(?:^|, )\**(\w+)", shown) == list(inspect.signature(call).parameters), name


@pytest.mark.parametrize("peer", PEERS)
def test_every_drop_in_is_in_the_table_and_in_the_example(peer):
    code = (ROOT / "examples/drop_ins.py").read_text()
    table = "".join(line for line in prose(ROOT / "docs/guide/migration.md").splitlines() if line.startswith("|"))
    module = importlib.import_module(f"kvsieve.compat.{peer}")
    calls = {name for name in module.__all__ if callable(getattr(module, name))}
    assert calls
    assert [call for call in calls if f"`{call}`" not in table or not re.search(rf"\b{call}\b", code)] == []


def test_the_drop_ins_lead_to_every_section_of_their_differences():
    differences = (ROOT / "docs/reference/compat.md").resolve()
    linked = {anchor for file, anchor in links(ROOT / "docs/guide/migration.md") if file == differences}
    assert linked == anchors(differences) - {"drop-in-calls", "releases"}
