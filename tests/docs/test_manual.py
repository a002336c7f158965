"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys
from urllib.parse import unquote

import click
import pytest
from markdown_it import MarkdownIt

from drynpu import cli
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
    code: f"{page.stem}-{number}"
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"), start=1)
    if page.name != "testing.md"
}


@pytest.mark.parametrize("code", EXAMPLES, ids=EXAMPLES.values())
def test_python_examples_run_on_the_device(code, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    done = run(*DRYNPU, "run", "--devices", 2, "example.py", cwd=tmp_path, env={"HF_HUB_OFFLINE": 1})
    assert "peak memory npu:" in done.stderr


def test_the_example_suite_passes_on_the_device(tmp_path):
    for name, code in zip(("conftest.py", "test_it.py"), blocks(ROOT / "docs/testing.md", "python"), strict=True):
        (tmp_path / name).write_text(code, encoding="utf-8")
    done = run(sys.executable, "-m", "pytest", "--drynpu", "-m", "npu", cwd=tmp_path, env={"REQUIRE_NPU": 1})
    assert "1 passed" in done.stdout and "peak memory npu:" in done.stdout


def test_the_script_to_port_gets_the_summary_that_is_shown(tmp_path):
    [script], [summary] = (blocks(ROOT / "docs/porting.md", language) for language in ("text", ""))
    (tmp_path / "train.py").write_text(script, encoding="utf-8")
    done = run(*DRYNPU, "run", "--keep-going", "train.py", cwd=tmp_path, env={"TORCH_TRANSFER_TO_NPU": 1}, status=1)
    assert done.stderr.endswith(summary)
    command, _, listing = blocks(ROOT / "docs/porting.md", "console")[0].partition("\n")
    assert run(*DRYNPU, *command.split()[2:], cwd=tmp_path).stdout == listing


def test_shell_examples_use_real_commands_and_options():
    """They name the reader's own files, so they are parsed and not run."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    lines = [shlex.split(line, comments=True) for line in re.findall(r"^(?:\w+=\w+ )*drynpu (.*)", text, re.M)]
    assert len(lines) > 10
    for name, *arguments in lines:
        command = cli.main.commands[name]
        command.make_parser(click.Context(command, **command.context_settings)).parse_args(arguments)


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
