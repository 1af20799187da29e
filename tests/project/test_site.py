"""The manual builds into a site, its links lead somewhere, and its reference is complete."""

import importlib
import json
import re
import runpy
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).parents[2]
PUBLIC = runpy.run_path(str(ROOT / "tools/manual/api_reference.py"))["public_names"](
    (ROOT / "docs/reference/python.md").read_text("utf-8")
)


def build_site(folder, **settings):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(folder), **settings))
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return build_site(tmp_path_factory.mktemp("site"))


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("commands/#flashevolve-eval", "exit with 1 if the mean is worse"),
        ("commands/#flashevolve-evolve-evaluator", "--limit-memory-mb"),
        ("commands/#flashevolve-optimize-algorithm-ace", "--no-labels"),
        ("python/#context", "report_bad_reply(cause"),
        ("python/#pool", "best"),
        ("python/#short_gc_pauses", "garbage collector"),
        ("log/#modelcalled", "retries: int = 0"),
    ],
)
def test_a_search_finds_what_was_generated(site, place, words):
    entries = json.loads((site / "search/search_index.json").read_text("utf-8"))["docs"]
    [text] = (entry["text"] for entry in entries if entry["location"] == f"reference/{place}")
    assert words in text


def test_the_site_loads_nothing_from_the_network(site):
    fetching = re.compile(r"""<(?:script|link|img)\b[^>]*\b(?:src|href)=["'](?:https?:)?//""")
    assert [page for page in site.rglob("*.html") if fetching.search(page.read_text("utf-8"))] == []


@pytest.mark.parametrize("target", ["gone.md", "README.md#gone"])
def test_a_broken_link_fails_the_build(tmp_path, target, caplog):
    (docs := tmp_path / "docs").mkdir()
    (docs / "README.md").write_text(f"# Home\n\n[A link]({target})\n")
    with pytest.raises(Abort):
        build_site(tmp_path / "site", docs_dir=str(docs), nav=["README.md"], hooks=[])
    assert "gone" in caplog.text


@pytest.mark.parametrize("name", ["README.md", "examples/README.md"])
def test_links_from_outside_the_site_lead_somewhere(site, name):
    page = ROOT / name
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", page.read_text("utf-8")):
        path = (page.parent / target).resolve()
        assert path.exists(), target
        if anchor and path.is_relative_to(ROOT / "docs"):
            built = site / path.relative_to(ROOT / "docs").with_suffix("") / "index.html"
            assert f'id="{anchor}"' in built.read_text("utf-8"), f"{target}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    folders = ("flashevolve", "adapters", "policies", "examples", "benchmarks", "tools")
    sources = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    named = {
        name
        for file in sources
        for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))
    }
    assert named and [name for name in named if not (ROOT / name).exists()] == []


# `flashevolve.data` also exports what the command line needs of it.
@pytest.mark.parametrize("name", sorted(set(PUBLIC) - {"flashevolve.data", "flashevolve.workflow"}))
def test_the_reference_lists_all_that_a_module_exports(name):
    module = importlib.import_module(name)
    defined = (
        key for key, value in vars(module).items() if getattr(value, "__module__", None) == name
    )
    exported = {key for key in getattr(module, "__all__", defined) if not key.startswith("_")}
    assert {key for key in exported if f"{name}.{key}" not in PUBLIC} == set(PUBLIC[name])
