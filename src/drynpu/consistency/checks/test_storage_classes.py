# mypy: ignore-errors
"""Checks the storage class of each dtype. These classes are the host's, whatever device is loaded."""

import unittest
import warnings

import torch


class StorageClassTestCase(unittest.TestCase):
    def setUp(self):
        quiet = warnings.catch_warnings()
        quiet.__enter__()
        self.addCleanup(quiet.__exit__)
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")

    def check_class(self, storage_class, dtype, element_size):
        storage = storage_class(3)
        self.assertIsInstance(storage, storage_class)
        self.assertEqual((storage.dtype, storage.device.type), (dtype, "cpu"))
        self.assertEqual((storage.element_size(), storage.nbytes()), (element_size, 3 * element_size))
        self.assertEqual(storage_class().size(), 0)
        with self.assertRaisesRegex(RuntimeError, "'dtype' cannot be specified"):
            storage_class(dtype=dtype)


class TestStorageClasses(StorageClassTestCase):
    def test_double_storage(self):
        self.check_class(torch.DoubleStorage, torch.float64, 8)

    def test_float_storage(self):
        self.check_class(torch.FloatStorage, torch.float32, 4)

    def test_half_storage(self):
        self.check_class(torch.HalfStorage, torch.float16, 2)

    def test_bfloat16_storage(self):
        self.check_class(torch.BFloat16Storage, torch.bfloat16, 2)

    def test_long_storage(self):
        self.check_class(torch.LongStorage, torch.int64, 8)

    def test_int_storage(self):
        self.check_class(torch.IntStorage, torch.int32, 4)

    def test_short_storage(self):
        self.check_class(torch.ShortStorage, torch.int16, 2)

    def test_char_storage(self):
        self.check_class(torch.CharStorage, torch.int8, 1)

    def test_byte_storage(self):
        self.check_class(torch.ByteStorage, torch.uint8, 1)

    def test_bool_storage(self):
        self.check_class(torch.BoolStorage, torch.bool, 1)

    def test_complex_double_storage(self):
        self.check_class(torch.ComplexDoubleStorage, torch.complex128, 16)

    def test_complex_float_storage(self):
        self.check_class(torch.ComplexFloatStorage, torch.complex64, 8)

    def test_quint8_storage(self):
        self.check_class(torch.QUInt8Storage, torch.quint8, 1)

    def test_qint8_storage(self):
        self.check_class(torch.QInt8Storage, torch.qint8, 1)

    def test_qint32_storage(self):
        self.check_class(torch.QInt32Storage, torch.qint32, 4)

    def test_quint4x2_storage(self):
        self.check_class(torch.QUInt4x2Storage, torch.quint4x2, 1)

    def test_quint2x4_storage(self):
        self.check_class(torch.QUInt2x4Storage, torch.quint2x4, 1)

    def test_dtype_of_each_class(self):
        self.assertIs(torch.DoubleStorage.dtype, torch.float64)
        self.assertIs(torch.FloatStorage.dtype, torch.float32)
        self.assertIs(torch.HalfStorage.dtype, torch.float16)
        self.assertIs(torch.BFloat16Storage.dtype, torch.bfloat16)
        self.assertIs(torch.LongStorage.dtype, torch.int64)
        self.assertIs(torch.IntStorage.dtype, torch.int32)
        self.assertIs(torch.ShortStorage.dtype, torch.int16)
        self.assertIs(torch.CharStorage.dtype, torch.int8)
        self.assertIs(torch.ByteStorage.dtype, torch.uint8)
        self.assertIs(torch.BoolStorage.dtype, torch.bool)
        self.assertIs(torch.ComplexDoubleStorage.dtype, torch.complex128)
        self.assertIs(torch.ComplexFloatStorage.dtype, torch.complex64)
        self.assertIs(torch.QUInt8Storage.dtype, torch.quint8)
        self.assertIs(torch.QInt8Storage.dtype, torch.qint8)
        self.assertIs(torch.QInt32Storage.dtype, torch.qint32)
        self.assertIs(torch.QUInt2x4Storage.dtype, torch.quint2x4)


if __name__ == "__main__":
    unittest.main()
