import copy
import io
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import torch_npu
from agreement import findings_of
from helpers import assert_same, python

VALUES = torch.arange(6.0).view(2, 3)


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize(
    ("location", "device"), [(None, "npu:1"), ("cpu", "cpu"), ("npu", "npu:0"), ({"npu:1": "npu:0"}, "npu:0")]
)
def test_save_and_load(location, device, as_zip):
    base = VALUES.npu(1)
    # The card refuses to write the legacy format. A run that allows it does, and so did release 0.1.0.
    file, found = findings_of(lambda: saved([base, base.t()[1:]], _use_new_zipfile_serialization=as_zip))
    assert bool(found) != as_zip
    whole, part = torch.load(file, map_location=location)
    assert str(whole.device) == device and torch.equal(part.cpu(), VALUES.t()[1:])
    assert whole.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()


def test_the_file_has_the_cards_tag_and_description():
    content = zipfile.ZipFile(saved(VALUES.npu())).read("archive/data.pkl")
    for text in (b"npu:0", b"base_sizes_/2/3/", b"base_strides_/3/1/", b"storage_sizes_/2/3/", b"npu_format_/ND"):
        assert text in content


def test_plain_torch_opens_a_checkpoint(tmp_path):
    torch.save({"weight": torch.nn.Parameter(VALUES.npu()), "rng": torch.npu.get_rng_state()}, tmp_path / "a.pt")
    program = "import torch; print(hasattr(torch, 'npu'), torch.load('a.pt', map_location='cpu')['weight'].tolist())"
    assert python(program, cwd=tmp_path).stdout == f"False {VALUES.tolist()}\n"


@pytest.mark.parametrize(("location", "device"), [(None, "npu"), ("cpu", "cpu")])
def test_a_file_from_before_release_2_1(location, device):
    class Old:
        def __reduce__(self):
            return torch_npu.utils.storage._rebuild_npu_tensor, (
                VALUES._typed_storage(),
                0,
                (2, 3),
                (3, 1),
                False,
                {},
                2,
            )

    loaded = torch.load(saved(Old()), map_location=location, weights_only=True)
    assert loaded.device.type == device and torch.equal(loaded.cpu(), VALUES)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_on_the_same_card_and_independent(duplicate):
    original = VALUES.npu(1)
    twin = duplicate(original)
    original.zero_()
    assert twin.device == original.device
    assert_same(twin, VALUES)


def test_safetensors(tmp_path):
    safetensors.torch.save_file({"weight": VALUES.npu().bfloat16()}, tmp_path / "a.safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "a.safetensors", device="npu:1")["weight"], VALUES.bfloat16())


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_after_the_device_is_in_use(start_method):
    total = torch.zeros(3, device="npu")
    for batch in DataLoader(VALUES, num_workers=2, pin_memory=True, multiprocessing_context=start_method):
        assert batch.is_pinned()
        total += batch[0].npu(non_blocking=True)
    assert_same(total, VALUES.sum(0))
