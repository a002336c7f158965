"""`drynpu audit`, `support`, `check` and `verify`: four views of one inquiry, which share their options.

The work is imported inside the commands, so that `drynpu run` and `--help` do not pay for it.
"""

from __future__ import annotations

import itertools
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from drynpu import __version__
from drynpu.errors import DrynpuError, say

if TYPE_CHECKING:
    from drynpu.consistency.environments import Environment
    from drynpu.consistency.results import Report

_Command = Callable[..., None]
_PATH = click.Path(path_type=Path, readable=False)
_SUFFIXES = {".json": "json", ".md": "markdown", ".html": "html", ".htm": "html"}


def _options(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_common = _options(
    click.argument("apis", nargs=-1, metavar="API..."),
    click.option("--from", "lists", type=_PATH, multiple=True, metavar="FILE", help="A list of APIs; - is stdin."),
    click.option("--members", is_flag=True, help="Expand each module or class to its public APIs."),
    click.option(
        "--format",
        "form",
        type=click.Choice(["text", "json", "markdown", "html"], case_sensitive=False),
        help="[default: as the suffix of --output says, else text; html for verify --members]",
    ),
    click.option("--lang", type=click.Choice(["en", "zh"], case_sensitive=False), default="en", help="[default: en]"),
    click.option("-o", "--output", type=_PATH, metavar="FILE", help="Write the report here, and not to stdout."),
)
_tests = click.option("--tests", type=_PATH, metavar="DIR", help="The test folder of a PyTorch checkout, or any other.")
_trace = click.option("--trace", is_flag=True, help="Run the candidate tests, to confirm that they call the API.")
_chip = click.option("--chip", metavar="CHIP", help="A2, A3, 950DT, or a chip such as 910B3. [default: A2]")
_docs = click.option("--docs", type=_PATH, metavar="DIR", help="Your copy of the vendor's support pages.")
_running = _options(
    click.option("--python", "pythons", multiple=True, metavar="EXE", help="Run tests with this Python."),
    click.option(
        "--max-tests",
        type=click.IntRange(0),
        default=5,
        metavar="N",
        help="Suite tests to run per API. [default: 5]",
    ),
    click.option(
        "--timeout", type=click.FloatRange(0, min_open=True), default=60, metavar="S", help="Per test. [default: 60]"
    ),
)


def _inquire(command: str, options: dict[str, Any]) -> Report:
    from drynpu.consistency.inquiry import Request, inquire
    from drynpu.consistency.names import read_list

    # So that a terminated run stops its workers, as an interrupted one does.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
    family = _family(options)
    names = [*options["apis"], *(name for path in options["lists"] for name in read_list(path))]
    if not names and (command != "check" or options["members"]):
        raise DrynpuError(f"no API is named. Give names or --from FILE, as in: drynpu {command} torch.add")
    if options.get("trace") and not options["tests"]:
        raise DrynpuError("--trace runs the tests of a suite. Give --tests DIR.")
    for file in options.get("own_tests", ()):
        if not file.is_file() or file.suffix != ".py":
            raise DrynpuError(f"--test-file: {file} is not a Python file. Give the file that holds your tests.")
    if options["output"] and options["output"].is_dir():
        raise DrynpuError(f"--output: {options['output']} is a folder. Name a file.")
    if options["output"]:
        _protect_inputs(options["output"], options)
    passed_on = ("members", "tests", "trace", "docs", "max_tests", "timeout", "own_tests", "emit_to")
    given = {name: options[name] for name in passed_on if name in options}
    return inquire(Request(command, names, _environments(options), family=family, chip=_model(options), **given))


def _protect_inputs(output: Path, options: dict[str, Any]) -> None:
    from drynpu.files import refuse_overwriting

    refuse_overwriting(
        output, [*options["lists"], *options.get("own_tests", ()), *(one.python for one in _environments(options))]
    )
    for name, suffix in (("tests", ".py"), ("emit_to", ".py"), ("docs", ".md")):
        refuse_overwriting(output, filter(None, [options.get(name)]), [suffix])


def _environments(options: dict[str, Any]) -> list[Environment]:
    from drynpu.consistency.environments import Environment

    return list(dict.fromkeys(map(Environment.of, options.get("pythons") or [sys.executable])))


def _family(options: dict[str, Any]) -> str:
    from drynpu.ascend.support import find_family

    return find_family("A2" if options.get("chip") is None else options["chip"])


def _model(options: dict[str, Any]) -> str | None:
    from drynpu.ascend.chips import find_chip

    try:
        return find_chip(options.get("chip") or "").model
    except DrynpuError:  # a family; the 950DT bears on the vendor's docs alone
        return "910_9392" if _family(options) == "A3" else None


def _form(options: dict[str, Any], default: str = "text") -> str:
    suffix = options["output"].suffix.lower() if options["output"] else ""
    return str(options["form"] or _SUFFIXES.get(suffix, default))


def _finish(found: Report, options: dict[str, Any], form: str) -> None:
    from drynpu.consistency.report import data, markdown, statements, text
    from drynpu.files import refuse_overwriting, write_file

    report, language, output = data.as_data(found, __version__), options["lang"], options["output"]
    if form == "html":
        from drynpu.consistency.report.page import as_html

        content = as_html(report, language)
        if not output and sys.stdout.isatty():
            names = (Path(f"drynpu-report{f'-{n}' if n else ''}.html") for n in itertools.count())
            output = next(name for name in names if not os.path.lexists(name))
    elif form == "markdown":
        content = markdown.as_markdown(report, language, options.get("pull_request", False))
    else:
        content = json.dumps(report, indent=2) + "\n" if form == "json" else text.as_text(report, language)
    content = content.encode(errors="replace").decode()
    if output:
        refuse_overwriting(output, [path for result in found.results for path in result.emitted])
        write_file(output, content)
        say(f"wrote {output}")
    else:
        click.echo(content.encode(), nl=False)
    if output or form != "text":
        says = statements.Statements(report)
        for result in report["results"]:
            if lines := says.missing(result):
                say(f"{statements.one_line(result['api'])}: {' '.join(lines)}")
    sys.exit(found.exit_status)


@click.command()
@_options(_common, _tests, _trace, _running)
def audit(**options: Any) -> None:
    """Find how a test suite covers APIs: directly, indirectly or not.

    The suite is read, not run, unless --trace is given.
    """
    if not options["tests"]:
        raise DrynpuError("audit needs a suite. Give --tests the test folder of a PyTorch checkout.")
    if len(options["pythons"]) > options["trace"]:
        raise DrynpuError("audit takes one --python, and only with --trace.")
    _finish(_inquire("audit", options), options, _form(options))


@click.command()
@_options(_common, _chip, _docs)
def support(**options: Any) -> None:
    """Say what the vendor's docs say of APIs, per chip, with dtypes."""
    _finish(_inquire("support", options), options, _form(options))


@click.command()
@_options(_common, _tests, _running)
@click.option("--chip", metavar="CHIP", help="The chip to simulate, such as 910B3.")
def check(**options: Any) -> None:
    """Run the checks for APIs on the npu; with no API, all that are bundled.

    A card is used where one works, and otherwise the dry run. The exit status is 1 if a check fails.
    """
    if options["chip"] is not None and _family(options) not in ("A2", "A3"):
        raise DrynpuError(f"--chip: {options['chip']} cannot be simulated. Choose an A2 or A3, such as 910B3.")
    _finish(_inquire("check", options), options, _form(options))


@click.command()
@_options(_common, _tests, _trace, _chip, _docs, _running)
@click.option("--pull-request", is_flag=True, help="Write the Markdown of a pull request's description.")
@click.option("--emit-test", "emit_to", type=_PATH, metavar="DIR", help="Write a test of each API under DIR.")
@click.option(
    "--test-file", "own_tests", type=_PATH, multiple=True, metavar="FILE", help="Run and judge your own test."
)
def verify(**options: Any) -> None:
    """Audit, look up and check APIs, and conclude what has to be done.

    Repeat --python for a matrix of torch versions. The exit status is 0 if no check fails, 1 if one does, and 2 on
    bad input.
    """
    folder = options["emit_to"]
    form = _form(options, "markdown" if options["pull_request"] else "html" if options["members"] else "text")
    if options["pull_request"] and form != "markdown":
        raise DrynpuError(f"--pull-request writes Markdown, not {form}. Give --format markdown.")
    if folder and folder.exists() and not folder.is_dir():
        raise DrynpuError(f"--emit-test: {folder} is a file. Name a folder.")
    _finish(_inquire("verify", options), options, form)
