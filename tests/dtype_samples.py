"""Whether the device refuses an OpInfo in a dtype."""

import itertools
import re
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from opinfo import arguments_on

OPINFOS = {op.full_name: op for op in op_db}


def refusal_of(name, dtype, samples=None):
    """The rule that the first refused sample meets. Samples are built on the host, so only the operator can."""
    op = OPINFOS[name]
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in itertools.islice(op.sample_inputs("cpu", getattr(torch, dtype)), samples):
            args, kwargs = arguments_on("npu", op, sample)
            try:
                op(*args, **kwargs)
            except Exception as error:
                rule = re.search(r"^drynpu: .* \[([\w-]+)\]$", str(error), re.M)
                if rule and rule[1] != "channels-last":  # no matter of dtypes
                    return rule[1]
    return None
