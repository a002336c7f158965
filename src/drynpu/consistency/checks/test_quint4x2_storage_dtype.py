# mypy: ignore-errors
"""Checks torch.QUInt4x2Storage.dtype, which is the same whatever device is loaded."""

import unittest
import warnings

import torch


class TestQUInt4x2StorageDtype(unittest.TestCase):
    def setUp(self):
        quiet = warnings.catch_warnings()
        quiet.__enter__()
        self.addCleanup(quiet.__exit__)
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")

    def test_dtype_is_quint4x2(self):
        self.assertIs(torch.QUInt4x2Storage.dtype, torch.quint4x2)
        self.assertIs(torch.QUInt4x2Storage().dtype, torch.quint4x2)
        others = (torch.quint8, torch.qint8, torch.qint32)
        self.assertIn(torch.QUInt4x2Storage.dtype, (*others, torch.quint4x2))
        self.assertNotIn(torch.QUInt4x2Storage.dtype, others)

    def test_dtype_is_the_same_with_the_accelerator_loaded(self):
        device_module = torch.get_device_module()
        self.assertTrue(device_module.is_available())
        self.assertIs(torch.QUInt4x2Storage.dtype, torch.quint4x2)
        # A backend need not have a class of its own for it.
        if own_class := getattr(device_module, "QUInt4x2Storage", None):
            self.assertIs(own_class.dtype, torch.quint4x2)
            self.assertIs(own_class().dtype, torch.quint4x2)


if __name__ == "__main__":
    unittest.main()
