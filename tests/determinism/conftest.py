import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def level():
    """Sets the level without the notice about torch's flag, and resets it and the threads afterwards."""

    def set_level(number):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The deterministic level")
            torch.npu.set_deterministic_level(number)

    threads = torch.get_num_threads()
    yield set_level
    set_level(0)
    torch.set_num_threads(threads)
