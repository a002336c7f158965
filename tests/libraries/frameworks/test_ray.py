import pytest

# The detector alone: starting a cluster would ask the network what machine this is.
DETECT = """
from ray._private.accelerators.npu import NPUAcceleratorManager as Detector
print(Detector.get_current_node_num_accelerators(), Detector.get_current_node_accelerator_type())
"""


@pytest.mark.parametrize(("chip", "cards"), [("910B3", 2), ("910_9392", 16)])
def test_the_detector_counts_the_cards(framework, chip, cards):
    done = framework.on_cpu("drynpu", "run", "--chip", chip, "--devices", cards, "python", "-c", DETECT)
    assert done.stdout == f"{cards} Ascend{chip}\n"


def test_it_finds_none_without_a_dry_run(framework):
    assert framework.on_cpu("python", "-c", DETECT).stdout == "0 None\n"
