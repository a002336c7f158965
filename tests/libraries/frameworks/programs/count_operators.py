"""Runs a module, and writes to operators.json which of the vendor's operators it called: count_operators.py MODULE"""

import json
import runpy
import sys

from torch.utils._python_dispatch import TorchDispatchMode

called = set()


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "npu":
            called.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


del sys.argv[0]
with Counting():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
with open("operators.json", "w") as file:
    json.dump(sorted(called), file)
