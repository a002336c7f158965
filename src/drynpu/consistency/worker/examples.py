"""Runs the docstring's examples, and a little work of the API's subject, under the watch."""

from __future__ import annotations

import ast
import contextlib
import doctest
import inspect
import re
import textwrap
import warnings
from functools import partial
from typing import Any

from drynpu.consistency.worker import fixtures, sandbox
from drynpu.consistency.worker.forking import Emit
from drynpu.consistency.worker.inventing import writing
from drynpu.consistency.worker.snippets import Scope
from drynpu.consistency.worker.subject import Subject
from drynpu.consistency.worker.watching import Watch

_CUSTOMARY = ["import torch", "from torch import nn, optim, Tensor", "import torch.nn.functional as F"]
_CUSTOMARY += ["import torch.distributed as dist", "import numpy as np", "import io", "import os"]
_BLOCK = re.compile(r"^( *)[^\n]*::(?: *python)?\n(?: *:\w+:.*\n)*((?:\n|\1 +.*\n)+)", re.MULTILINE)


def _statements(docstring: str) -> list[str]:
    sources = []
    with contextlib.suppress(ValueError):
        # Many examples go on with >>> where doctest wants dots.
        sources = ["".join(example.source for example in doctest.DocTestParser().get_examples(docstring))]
    found = []
    for source in sources + [textwrap.dedent(block[2]) for block in _BLOCK.finditer(docstring + "\n")]:
        # A path from the root is put in the scratch folder.
        source = re.sub(r"""(["'])(?:file://)?[/~]+(?=\w)""", r"\1", source)
        with contextlib.suppress(SyntaxError, ValueError):
            found += [ast.unparse(node) for node in ast.parse(source).body]
    return found


def programs(subject: Subject) -> dict[str, list[str]]:
    found = {}
    for name, holder in (("the docstring", subject.declared), ("its class's docstring", subject.owner)):
        text = getattr(holder, "__doc__", None)
        if isinstance(text, str) and (statements := _statements(inspect.cleandoc(text))):
            found[name] = statements
    for prefixes, work in fixtures.WORK.items():
        if subject.name.startswith(prefixes):
            found[f"a use of {prefixes[0]}"] = writing.statements(work)
    return found


def _perform(statements: list[str], subject: Subject) -> None:
    """An example takes much for granted, so a statement that fails does not end it."""
    scope = Scope({}, "cpu")
    scope.variables |= {name: value for name, value in vars(subject.module).items() if not name.startswith("__")}
    with scope.cleanups:
        for statement in _CUSTOMARY + statements:
            with contextlib.suppress(Exception, SystemExit):
                scope.run(statement + "\n")


def run_examples(task: dict[str, Any], emit: Emit) -> None:
    """`program`, if it is given, is run in their place."""
    sandbox.confine(task["scratch"])
    warnings.simplefilter("ignore")
    subject = Subject(task["api"])
    listed = {"the setup of a call": [task["program"]]} if task["program"] else programs(subject)
    for name, statements in listed.items() if subject.can_be_watched else ():
        emit("start", case=name)
        if task.get("rehearse"):
            with contextlib.suppress(Exception):
                _perform(statements, subject)
        watch = Watch(subject, task, emit, name)
        watch.run(partial(_perform, statements, subject))
        emit("result", case=name, status="passed", calls=watch.seen)
