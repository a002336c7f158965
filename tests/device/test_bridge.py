import inspect
import re

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from drynpu import core

SPELLINGS = {
    "Sequence": "List",
    "list": "List",
    "tuple": "Tuple",
    "Record": "Dict[str, int]",
    "UntypedStorage": "Storage",
}
SPELLINGS |= {"Frame": "Tuple[str, int, str]"}
DECLARED = {name: member for name, member in vars(core.Core).items() if not name.startswith("_")}


def spelt(annotation):
    annotation = re.sub(r"(\w+) \| None", r"Optional[\1]", annotation)
    return re.sub(r"\w+", lambda word: SPELLINGS.get(word[0], word[0]), annotation)


def test_python_declares_each_function_as_the_core_defines_it():
    defined = {name.removeprefix("drynpu::") for name in torch._C._dispatch_get_all_op_names() if "drynpu::" in name}
    assert set(DECLARED) == {name for name in defined if is_native(name)}
    for name, function in DECLARED.items():
        schema, signature = torch._C._get_schema(f"drynpu::{name}", ""), inspect.signature(function)
        parameters = list(signature.parameters.values())[1:]
        assert [spelt(each.annotation) for each in parameters] == [str(each.type) for each in schema.arguments], name
        results = [str(each.type) for each in schema.returns]
        returned = "None" if not results else results[0] if len(results) == 1 else f"Tuple[{', '.join(results)}]"
        assert spelt(signature.return_annotation) == returned, name


def is_native(name):
    return ".py:" not in torch._C._dispatch_dump(f"drynpu::{name}") and "/dev/null" not in torch._C._dispatch_dump(
        f"drynpu::{name}"
    )


def test_no_mode_sees_the_bridge():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)

    x = torch.ones(1, device="npu")
    with Functions(), Operators():
        count, (alias,) = core.native.card_count(), core.native.host_aliases([x])
    assert (seen, count, alias.tolist()) == ([], 2, [1])
