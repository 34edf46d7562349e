"""The manual's links resolve, it names the whole interface, and its examples run."""

import re
import sys
from pathlib import Path

import pytest

import anygemm
from anygemm import compat

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md", *DOCS]


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```$", "", read(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    """The Python blocks, except those under a comment that starts with `<!-- not run`."""
    blocks = re.findall(r"^(<!-- not run[^\n]*\n)?```python\n(.*?)^```$", read(page), flags=re.DOTALL | re.MULTILINE)
    return [code for is_skipped, code in blocks if not is_skipped]


def label(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in DOCS if f"]({label(page)})" not in read(ROOT / "README.md")] == []


def test_the_architecture_page_names_real_files():
    paths = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", prose(ROOT / "docs" / "architecture.md"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/anygemm" / path).exists()] == []


@pytest.mark.parametrize(
    ("module", "pages"), [(anygemm, DOCS), (anygemm.nn, [ROOT / "docs" / "training.md"])], ids=["anygemm", "nn"]
)
def test_every_public_name_is_in_the_docs(module, pages):
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", read(page), flags=re.DOTALL)]
    assert set(module.__all__) - set(re.findall(r"\w+", " ".join(code))) == set()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=label)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "deep_gemm", compat)  # Even where DeepGEMM is installed.
    names = {}
    for code in examples(page):
        exec(compile(code, label(page), "exec"), names)
