"""The manual's examples run, and its links lead somewhere."""

import re
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from helpers import DRYNPU, ROOT, run

PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def anchors(page):
    found = tokens(page)
    titles = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


EXAMPLES = {
    code: f"{page.stem}-{number}" for page in PAGES for number, code in enumerate(blocks(page, "python"), start=1)
}


@pytest.mark.parametrize("code", EXAMPLES, ids=EXAMPLES.values())
def test_python_examples_run_on_the_device(code, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    done = run(*DRYNPU, "run", "--devices", 2, "example.py", cwd=tmp_path, env={"HF_HUB_OFFLINE": 1})
    assert "peak memory npu:" in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    children = [child for token in tokens(page) for child in token.children or ()]
    links = [unquote(child.attrs["href"]) for child in children if child.type == "link_open"]
    for link in (link for link in links if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.parametrize("readme", ["README.md", "README.zh-CN.md"])
def test_each_readme_lists_every_page(readme):
    text = (ROOT / readme).read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in text] == []


def test_every_make_target_that_is_named_exists():
    makefiles = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("tools/*.mk")])
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text("utf-8"), re.M)}
    assert named and named <= set(re.findall(r"^([a-z-]+):", makefiles, re.M))
