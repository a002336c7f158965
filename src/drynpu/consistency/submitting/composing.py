"""Lays out a test file as the vendor's contributors do."""

from __future__ import annotations

import itertools
import re
import sys
import textwrap
from pathlib import PurePosixPath

from drynpu.consistency.checking.comparing import tensor_devices
from drynpu.consistency.checking.invented import Specimen
from drynpu.consistency.submitting import assertions

HELPERS = "from torch.testing._internal.common_utils import TestCase, run_tests"
_DEVICE = 'device_type = accelerator.type if (accelerator := torch.accelerator.current_accelerator()) else "cpu"'
# The folders of the vendor's test/, by the names that are tested in each.
_FOLDERS = {
    r"distributed\.(algorithms|checkpoint|elastic|fsdp|pipelining|rpc|tensor)\b": r"distributed/\1",
    r"distributed\b|_C\._distributed": "distributed",
    r"fx\.experimental\b": "fx/experimental",
    r"(?:_C\._)?(autograd|fx|jit|nn|onnx|optim|package|profiler|testing|utils|_inductor)\b": r"\1",
    r"_dynamo\b|compiler?\b": "dynamo",
    r"_functorch\b|func\b|_C\._functorch": "functorch",
}
_ON_THE_RESULT = re.compile(r"\s*(with result|self\.assert.*(result|output))", re.DOTALL).match
_MAX_TESTS = 3


def folder_of(api: str) -> PurePosixPath:
    found = ((re.match(pattern, api.removeprefix("torch.")), folder) for pattern, folder in _FOLDERS.items())
    return PurePosixPath(next((match.expand(folder) for match, folder in found if match), ""))


def file_of(api: str) -> PurePosixPath:
    """Case is kept, because torch.tensor and torch.Tensor are two APIs."""
    folder, parts = folder_of(api), api.split(".")[1:] or [api]
    own = parts[len(folder.parts) :] if tuple(parts[: len(folder.parts)]) == folder.parts else parts
    return folder / f"test_{'_'.join(own or parts)}.py"


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower().strip("_")


def _body(specimen: Specimen) -> list[str]:
    snippet = specimen.snippet
    is_seeded = re.search(r"Net\(|torch\.nn\.[A-Z](?!arameter)", "".join(snippet["setup"]))
    lines = ["torch.manual_seed(0)"] * bool(is_seeded or any(one.get("drew") for one in specimen.cpu["snapshots"]))
    lines += snippet["setup"]
    if specimen.cpu["raised"]:
        return [*lines, assertions.expecting_error(specimen), "    " + snippet["steps"][0].removeprefix("result = ")]
    for number, step in enumerate(snippet["steps"], 1):
        stated = assertions.after_step(specimen, number)
        if step.endswith(":"):
            stated = [line for line in stated if line != "self.assertIsNone(entered)"]
            lines += [step if "entered" in "".join(stated) else "with result:"]
            lines += [textwrap.indent(line, "    ") for line in stated or ["pass"]]
        else:
            is_idle = step.startswith("#") or (step.startswith("output = list") and not stated)
            lines += [step] * (not is_idle) + stated
    return lines


def _titled(api: str, specimens: list[Specimen]) -> dict[str, list[str]]:
    tests: dict[str, list[str]] = {}
    for specimen in specimens:
        title, raised = f"test_{_snake(api.rpartition('.')[2])}", specimen.cpu["raised"]
        if raised:
            title += f"_raises_{_snake(raised['type'])}"
        elif options := specimen.snippet["options"]:
            title += f"_with_{'_and_'.join(map(_snake, options[:2]))}"
        body = _body(specimen)
        if body not in tests.values():
            names = (f"{title}_{n}" if n > 1 else title for n in itertools.count(1))
            tests[next(name for name in names if name not in tests)] = body
    return tests


def chosen(specimens: list[Specimen]) -> list[Specimen]:
    """One on the device if there is any, those that notice the most, and then the error paths."""
    working = [one for one in specimens if one.notices and any(map(_ON_THE_RESULT, _body(one)))]
    working = working or [one for one in specimens if one.notices]
    working.sort(key=lambda one: -len(one.notices))
    if on_device := [one for one in working if "npu" in tensor_devices(one.npu)]:
        working.insert(0, working.pop(working.index(on_device[0])))
    working[1:] = sorted(working[1:], key=lambda one: not one.snippet["goes_further"])
    return working[:_MAX_TESTS] + [one for one in specimens if one.cpu["raised"] and working]


def compose(api: str, module: str, specimens: list[Specimen], unfinished: str = "") -> str:
    """`unfinished` makes it a skeleton, and says why."""
    tests = _titled(api, specimens)
    if unfinished:
        remark = f"This test could not be written for you: {unfinished}"
        todo = f"Use {api}, with any tensors on device_type, and assert on what it does and on what it refuses."
        comment = [f"# {line}" for text in (remark, todo) for line in textwrap.wrap(text, 100)]
        tests["test_what_it_does"] = [*comment, 'self.fail("not written yet")']
    methods = [f"def {name}(self):\n" + textwrap.indent("\n".join(body), "    ") for name, body in tests.items()]
    definitions = list(dict.fromkeys(text for one in specimens for text in one.snippet["definitions"]))
    code = "\n".join(methods + definitions)
    imports = {line for one in specimens for line in one.snippet["imports"]} | {"import torch", HELPERS}
    imports |= {f"import {module}"} if unfinished and module else set()
    used = [
        line
        for line in imports
        if line in ("import torch", HELPERS) or re.search(rf"\b{re.escape(line.split()[-1])}\b", code)
    ]
    title = "".join(word[:1].upper() + word[1:] for part in api.split(".")[1:][-2:] for word in part.split("_"))
    blocks = [
        f'"""Checks {api} on the current accelerator, or else on the CPU."""\n\n{_sorted(used)}'
        + f"\n\n{_DEVICE}" * ("device_type" in code),
        *definitions,
        f"class Test{title}(TestCase):\n" + textwrap.indent("\n\n".join(methods), "    "),
        'if __name__ == "__main__":\n    run_tests()',
    ]
    return "\n\n\n".join(blocks) + "\n"


def _sorted(imports: list[str]) -> str:
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    standard = [line for line in ordered if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return "\n\n".join(
        "\n".join(group) for group in (standard, [one for one in ordered if one not in standard]) if group
    )


def from_bundled(text: str) -> str:
    """A bundled check needs only unittest, and is handed in with the vendor's usual base class."""
    text = text.removeprefix("# mypy: ignore-errors\n").replace("unittest.TestCase", "TestCase")
    text = text.replace("unittest.main()", "run_tests()")
    # After the last import that sorts before it.
    end = [*re.finditer(r"(?m)^(import torch.*|from torch\.[a-s]\S* import (\([^)]*\)|.*))\n", text)][-1].end()
    text = f"{text[:end]}{HELPERS}\n{text[end:]}"
    return (
        text
        if "unittest." in text
        else text.replace("\n\nimport unittest\n\n", "\n\n").replace("import unittest\n", "")
    )
