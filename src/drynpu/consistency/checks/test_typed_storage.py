# mypy: ignore-errors
"""Checks torch.TypedStorage on the current accelerator, or else on the CPU."""

import os
import struct
import tempfile
import unittest
import warnings

import torch

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


def make_storage(values=(0.0, 1.0, 2.0), device=DEVICE) -> torch.TypedStorage:
    return torch.tensor(values, dtype=torch.float32, device=device).storage()


class StorageTestCase(unittest.TestCase):
    def setUp(self):
        quiet = warnings.catch_warnings()
        quiet.__enter__()
        self.addCleanup(quiet.__exit__)
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")


class TestOnTheDevice(StorageTestCase):
    def test_typed_storage_wraps_untyped_bytes(self):
        untyped = torch.tensor([1.0, 2.0], device=DEVICE).untyped_storage()
        storage = torch.TypedStorage(wrap_storage=untyped, dtype=torch.int32)
        self.assertEqual((storage.dtype, len(storage), storage.device.type), (torch.int32, 2, DEVICE.type))

    def test_device(self):
        self.assertEqual(str(make_storage(device="cpu").device), "cpu")
        self.assertRegex(str(make_storage().device), DEVICE.type)

    def test_is_cuda(self):
        self.assertIs(make_storage().is_cuda, DEVICE.type == "cuda")

    def test_size_counts_elements(self):
        self.assertEqual(make_storage().size(), 3)

    def test_element_size(self):
        self.assertEqual(make_storage().element_size(), 4)

    def test_nbytes(self):
        self.assertEqual(make_storage().nbytes(), 12)

    def test_data_ptr_is_the_address_of_the_bytes(self):
        first, second = make_storage(), make_storage()
        self.assertGreaterEqual(abs(first.data_ptr() - second.data_ptr()), 12)

    def test_untyped_shares_the_bytes(self):
        storage = make_storage()
        self.assertIsInstance(storage.untyped(), torch.UntypedStorage)
        self.assertEqual((storage.untyped().data_ptr(), storage.untyped().size()), (storage.data_ptr(), 12))

    def test_tolist(self):
        self.assertEqual(make_storage().tolist(), [0.0, 1.0, 2.0])

    def test_fill_(self):
        storage = make_storage()
        self.assertIs(storage.fill_(7), storage)
        self.assertEqual(storage.tolist(), [7.0] * 3)

    def test_copy__crosses_devices(self):
        storage = make_storage()
        self.assertIs(storage.copy_(make_storage((5.0, 6.0, 7.0), "cpu")), storage)
        self.assertEqual(storage.tolist(), [5.0, 6.0, 7.0])

    def test_clone_is_independent(self):
        storage = make_storage()
        copy = storage.clone()
        storage.fill_(9)
        self.assertEqual((copy.tolist(), copy.device), ([0.0, 1.0, 2.0], storage.device))

    def test_cpu(self):
        on_host = make_storage().cpu()
        self.assertEqual((on_host.tolist(), on_host.device.type), ([0.0, 1.0, 2.0], "cpu"))

    def test_to(self):
        moved = make_storage(device="cpu").to(device=DEVICE)
        self.assertEqual((moved.tolist(), moved.device.type), ([0.0, 1.0, 2.0], DEVICE.type))

    def test_resizable(self):
        self.assertIs(make_storage().resizable(), True)

    def test_resize__keeps_the_first_elements(self):
        storage = make_storage()
        storage.resize_(5)
        self.assertEqual((storage.size(), storage.tolist()[:3]), (5, [0.0, 1.0, 2.0]))


class TestCasts(StorageTestCase):
    """Accelerators may lack the double and complex dtypes, so those are cast on the host."""

    def check_cast(self, cast, dtype, device=DEVICE):
        self.assertEqual((cast.dtype, cast.device.type), (dtype, torch.device(device).type))
        self.assertEqual(cast.cpu().tolist(), [0, 1])

    def test_double(self):
        self.check_cast(make_storage((0.0, 1.0), "cpu").double(), torch.float64, "cpu")

    def test_float(self):
        self.check_cast(make_storage((0.0, 1.0)).float(), torch.float32)

    def test_half(self):
        self.check_cast(make_storage((0.0, 1.0)).half(), torch.float16)

    def test_bfloat16(self):
        self.check_cast(make_storage((0.0, 1.0)).bfloat16(), torch.bfloat16)

    def test_long(self):
        self.check_cast(make_storage((0.0, 1.0)).long(), torch.int64)

    def test_int(self):
        self.check_cast(make_storage((0.0, 1.0)).int(), torch.int32)

    def test_short(self):
        self.check_cast(make_storage((0.0, 1.0)).short(), torch.int16)

    def test_char(self):
        self.check_cast(make_storage((0.0, 1.0)).char(), torch.int8)

    def test_byte(self):
        self.check_cast(make_storage((0.0, 1.0)).byte(), torch.uint8)

    def test_bool(self):
        self.check_cast(make_storage((0.0, 1.0)).bool(), torch.bool)

    def test_complex_double(self):
        self.check_cast(make_storage((0.0, 1.0), "cpu").complex_double(), torch.complex128, "cpu")

    def test_complex_float(self):
        self.check_cast(make_storage((0.0, 1.0), "cpu").complex_float(), torch.complex64, "cpu")


class TestOnTheHost(StorageTestCase):
    def test_type_names_the_class(self):
        self.assertEqual(make_storage(device="cpu").type(), "torch.FloatStorage")

    def test_pickle_storage_type(self):
        self.assertEqual(make_storage(device="cpu").pickle_storage_type(), "FloatStorage")

    def test_share_memory_(self):
        storage = make_storage(device="cpu")
        self.assertIs(storage.share_memory_(), storage)
        self.assertEqual((storage.is_shared(), storage.tolist()), (True, [0.0, 1.0, 2.0]))

    def test_is_shared(self):
        self.assertIs(make_storage(device="cpu").is_shared(), False)

    def test_from_buffer(self):
        self.assertEqual(torch.FloatStorage.from_buffer(struct.pack(">2f", 1, 2), "big").tolist(), [1.0, 2.0])

    def test_from_file(self):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "values")
            with open(path, "wb") as file:
                file.write(struct.pack("2f", 1, 2))
            self.assertEqual(torch.FloatStorage.from_file(path, False, 2).tolist(), [1.0, 2.0])


if __name__ == "__main__":
    unittest.main()
