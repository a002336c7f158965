"""Runs the vendor's test files on the simulated card, unmodified and each in its own process, and prints the pass rate.

python tools/run_vendor_tests.py OP_PLUGIN/test/test_custom_ops --implemented

Skipped tests are not counted. A test that a crash or the time limit cut off counts as failed, and so does a file
that cannot be imported, as one test.
"""

import ast
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import runpy
import signal
import sys
import tempfile
import time
import traceback
import unittest
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click

import drynpu
from drynpu.errors import DrynpuError

WHOLE_FILE = "(the file)"


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


def last_words(error):
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    return lines[0][:300]


def record_outcomes(journal):
    """Makes unittest write a line as soon as it knows something, so that a crash loses nothing."""

    def note(name, outcome, detail=""):
        print(json.dumps([name.removeprefix("__main__."), outcome, detail]), file=journal, flush=True)

    class Result(unittest.TextTestResult):
        def addSuccess(self, test):
            super().addSuccess(test)
            note(test.id(), "passed")

        def addSkip(self, test, reason):
            super().addSkip(test, reason)
            self.settle(test, "skipped", reason)

        def addError(self, test, err):
            super().addError(test, err)
            self.settle(test, "failed", last_words(err[1]))

        def addFailure(self, test, err):
            super().addFailure(test, err)
            self.settle(test, "failed", last_words(err[1]))

        def addSubTest(self, test, subtest, err):
            super().addSubTest(test, subtest, err)
            if err:
                self.settle(test, "failed", last_words(err[1]))

        def addExpectedFailure(self, test, err):
            super().addExpectedFailure(test, err)
            note(test.id(), "passed")

        def addUnexpectedSuccess(self, test):
            super().addUnexpectedSuccess(test)
            note(test.id(), "failed", "it was expected to fail")

        def settle(self, test, outcome, detail):
            name = getattr(test, "test_case", test).id()  # a subtest speaks for its test
            fixture = re.fullmatch(r"setUp\w+ \((.*)\)", name)  # and a class's fixture for all of its tests
            for each in [own for own in planned if own.startswith(f"{fixture[1]}.")] if fixture else [name]:
                note(each, outcome, detail)

    def run(self, suite):
        for test in cases([suite]):
            planned.append(test.id())
            note(test.id(), "planned")
        self.resultclass = Result
        return plain_run(self, suite)

    planned, plain_run = [], unittest.TextTestRunner.run
    unittest.TextTestRunner.run = run
    return note, planned


def run_file(path, folder, unskip):
    """The child. A file runs as `__main__`, since some set themselves up there, in an empty working folder."""
    os.setsid()
    os.chdir(folder)
    with open("output", "w") as output, open("journal", "w") as journal:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        note, planned = record_outcomes(journal)
        if unskip:
            unittest.skip = lambda reason: reason if callable(reason) else lambda test: test
        sys.argv, sys.path[0] = [str(path)], str(path.parent)
        import numpy  # the vendor's TestCase leaves it unseeded, and a run should repeat

        numpy.random.seed(0)
        try:
            names = runpy.run_path(str(path), run_name="__main__")
            if not planned:
                classes = [value for value in names.values() if isinstance(value, type)]
                own = [c for c in classes if issubclass(c, unittest.TestCase) and c.__module__ == "__main__"]
                unittest.TextTestRunner().run(unittest.TestSuite(map(unittest.TestLoader().loadTestsFromTestCase, own)))
        except SystemExit as stop:
            if stop.code and not planned and stop.code != 5:  # 5 is unittest's "no tests ran"
                note(WHOLE_FILE, "failed", f"it exited with {stop.code}")
        except unittest.SkipTest as skip:
            note(WHOLE_FILE, "skipped", str(skip))
        except Exception as error:
            traceback.print_exc()
            note(WHOLE_FILE, "failed", last_words(error))


class Run:
    def __init__(self, path, unskip, limit):
        self.path, self.folder, self.deadline = path, tempfile.TemporaryDirectory(), time.monotonic() + limit
        arguments = path.resolve(), self.folder.name, unskip
        self.process = multiprocessing.get_context("fork").Process(target=run_file, args=arguments)
        self.process.start()

    def finish(self):
        """Ends the file's processes, and gives each test's outcome and the file's output."""
        late = self.process.is_alive()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        why = "the time limit was reached" if late else f"the process ended with status {self.process.exitcode}"
        with self.folder:
            journal, output = (
                file.read_text(errors="replace") if file.exists() else ""
                for file in (Path(self.folder.name, "journal"), Path(self.folder.name, "output"))
            )
        outcomes, settled = {}, set()
        for name, outcome, detail in map(json.loads, journal.split("\n")[:-1]):
            if outcome == "planned":
                outcomes[name] = "failed", why
            elif name not in settled:
                outcomes[name] = outcome, detail
                settled.update([name] * (outcome == "failed"))
        if self.process.exitcode and not outcomes:
            outcomes[WHOLE_FILE] = "failed", why
        return outcomes, output


def run_all(paths, jobs, unskip, limit):
    waiting, running = list(reversed(paths)), []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(Run(waiting.pop(), unskip, limit))
            multiprocessing.connection.wait([run.process.sentinel for run in running], timeout=0.2)
            for run in [run for run in running if not run.process.is_alive() or time.monotonic() > run.deadline]:
                running.remove(run)
                yield run.path, *run.finish()
    finally:
        for run in running:
            run.finish()


def tests_only_implemented(path):
    """Whether the file calls some of the vendor's operators, and none that drynpu lacks."""
    from drynpu.ops.families import OPERATORS

    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return False
    owners = ("torch_npu", "torch.ops.npu", "torch_npu.atb")
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in owners}
    names = {name.removesuffix("_out") for name in names if re.match(r"_?npu_|fast_gelu|get_npu_format", name)}
    return bool(names) and names <= {operator.name for operator in OPERATORS.values()}


def tally(counts):
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--implemented", is_flag=True, help="Only files all of whose npu_* operators drynpu has.")
@click.option("--unskip", is_flag=True, help="Also run tests that are marked with unittest.skip.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, show_default=True, help="Files to run at once.")
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), default=900, show_default=True, help="Seconds a file."
)
@click.option("--min-rate", type=click.FloatRange(0, 100), default=100, show_default=True, help="Exit with 1 below it.")
@click.option("-v", "--verbose", is_flag=True, help="Print the output of files with failures.")
def main(paths, implemented, unskip, jobs, timeout, min_rate, verbose):
    try:
        drynpu.activate()
        import torch_npu.testing.testcase  # noqa: F401  (once, for every child; it starts no device)
    except (DrynpuError, ImportError) as error:
        raise click.ClickException(str(error)) from None
    files = [file for path in paths for file in (sorted(path.rglob("test_*.py")) if path.is_dir() else [path])]
    files = [file for file in dict.fromkeys(files) if not implemented or tests_only_implemented(file)]
    if not files:
        raise click.ClickException(f"no test_*.py file to run in {', '.join(map(str, paths))}")
    total = Counter()
    for path, outcomes, output in run_all(files, jobs, unskip, timeout):
        counts = Counter(outcome for outcome, _ in outcomes.values())
        total += counts
        click.echo(f"{path.name}: {tally(counts)}")
        for name, (outcome, detail) in outcomes.items():
            if outcome == "failed":
                click.echo(f"    {name}: {detail}")
        if verbose and counts["failed"]:
            click.echo(output)
    counted = total["passed"] + total["failed"]
    if not counted:
        raise click.ClickException(f"no test ran ({total['skipped']} skipped)")
    rate = 100 * total["passed"] / counted
    click.echo(f"{len(files)} files: {tally(total)}. Pass rate {rate:.1f}%, skips not counted.")
    sys.exit(rate < min_rate)


if __name__ == "__main__":
    main()
