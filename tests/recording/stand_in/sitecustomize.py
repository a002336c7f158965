"""Turns the dry run that is being recorded into another card: one with other rows, or with faults."""

import json
import os
import sys
import time


def change_rows(added, removed):
    """`removed` has an overload and an effect for each row. `*` is any overload."""
    from drynpu.ascend.profile import Layer, Profile, rows_of

    def is_kept(row):
        return not any(row.effect.startswith(effect) and name in ("*", row.operator) for name, effect in removed)

    def load(*layers, load=Profile.load):
        known = load(*layers)
        rows = {operator: list(filter(is_kept, rows)) for operator, rows in known.rows.items()}
        return Profile(known.facts, rows).under(Layer(rows_of({"evidence": "a test", **row} for row in added)))

    Profile.load = load


def plant_faults():
    """Each strikes in int16 alone."""
    import torch

    late, spoilt = [], []

    def synchronize():
        if spoilt or late:
            raise RuntimeError((spoilt or [late.pop()])[0])

    def replace(name, fault):
        def kernel(x):
            if x.dtype == torch.int16:
                fault()
            return getattr(x.cpu(), name)().npu()

        library.impl(name, kernel, "PrivateUse1")

    def spoil():
        spoilt.append(f"{__file__}:1 NPU function error: device error, error code is 507035")
        library.impl("add.Tensor", lambda *_, **__: synchronize(), "PrivateUse1")

    library = sys.modules[__name__].library = torch.library.Library("aten", "IMPL")
    torch.npu.synchronize = synchronize
    replace("cos", lambda: late.append(f"{__file__}:1 call aclnnCos failed, error code is 161002"))
    replace("log", spoil)
    replace("sin", os.abort)
    replace("tanh", lambda: time.sleep(600))


if "drynpu.probing.worker" in sys.orig_argv:
    sys.modules.update(numpy=None, expecttest=None)  # a card's machine need not have them
    if "CARD_ROWS" in os.environ:
        change_rows(**json.loads(os.environ["CARD_ROWS"]))
    if "CARD_FAULTS" in os.environ:
        plant_faults()
