# mypy: ignore-errors
"""Checks reading a package back. Tensors are on the current accelerator, or else on the CPU."""

import io
import json
import platform
import unittest

import torch
from torch.package import (
    Directory,
    Importer,
    ObjMismatchError,
    ObjNotFoundError,
    OrderedImporter,
    PackageExporter,
    PackageImporter,
    is_from_package,
    sys_importer,
)

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


def open_package(buffer, **options) -> PackageImporter:
    return PackageImporter(io.BytesIO(buffer.getvalue()), **options)


def sample_package(**options) -> PackageImporter:
    buffer = io.BytesIO()
    with PackageExporter(buffer) as exporter:
        exporter.save_source_string("shapes", "import json\nclass Square:\n    sides = 4")
        exporter.save_text("data", "note.txt", "größe")
        exporter.save_binary("data", "blob.bin", b"\x00\xff")
    return open_package(buffer, **options)


class TestResources(unittest.TestCase):
    def test_save_text_stores_utf8(self):
        buffer = io.BytesIO()
        with PackageExporter(buffer) as exporter:
            exporter.save_text("data", "note.txt", "größe")
        self.assertEqual(open_package(buffer).load_binary("data", "note.txt"), "größe".encode())

    def test_save_binary_stores_the_bytes(self):
        buffer = io.BytesIO()
        with PackageExporter(buffer) as exporter:
            exporter.save_binary("data", "blob.bin", bytes(range(256)))
        self.assertEqual(open_package(buffer).load_binary("data", "blob.bin"), bytes(range(256)))

    def test_load_text_decodes(self):
        self.assertEqual(sample_package().load_text("data", "note.txt"), "größe")
        with self.assertRaises(UnicodeDecodeError):
            sample_package().load_text("data", "blob.bin")

    def test_load_binary_gives_the_bytes(self):
        self.assertEqual(sample_package().load_binary("data", "blob.bin"), b"\x00\xff")
        with self.assertRaises(RuntimeError):
            sample_package().load_binary("data", "missing.bin")

    def test_save_pickle_keeps_a_tensor_and_its_device(self):
        buffer, weights = io.BytesIO(), torch.arange(6.0, device=DEVICE).view(2, 3)
        with PackageExporter(buffer) as exporter:
            exporter.save_pickle("model", "weights.pkl", {"weights": weights})
        torch.testing.assert_close(open_package(buffer).load_pickle("model", "weights.pkl"), {"weights": weights})

    def test_load_pickle_maps_the_location(self):
        buffer, weights = io.BytesIO(), torch.arange(6.0, device="cpu")
        with PackageExporter(buffer) as exporter:
            exporter.save_pickle("model", "weights.pkl", weights)
        loaded = open_package(buffer).load_pickle("model", "weights.pkl", map_location=DEVICE)
        torch.testing.assert_close(loaded, weights.to(DEVICE))


class TestImporting(unittest.TestCase):
    def test_package_importer_asks_before_using_an_outside_module(self):
        self.assertIsInstance(sample_package(), PackageImporter)
        with self.assertRaisesRegex(ImportError, "json"):
            sample_package(module_allowed=lambda name: name != "json")

    def test_import_module_loads_only_what_was_packaged(self):
        importer = sample_package()
        self.assertEqual(importer.import_module("shapes").Square.sides, 4)
        self.assertIs(importer.import_module("json"), json)
        with self.assertRaises(ModuleNotFoundError):
            importer.import_module("platform")

    def test_id_tells_importers_apart(self):
        first, second = sample_package(), sample_package()
        self.assertNotEqual(first.id(), second.id())
        self.assertEqual(first.import_module("shapes").__name__, f"{first.id()}.shapes")

    def test_python_version_is_the_exporters(self):
        self.assertEqual(sample_package().python_version(), platform.python_version())

    def test_is_from_package(self):
        shapes = sample_package().import_module("shapes")
        self.assertEqual([is_from_package(one) for one in (shapes, shapes.Square(), json)], [True, True, False])

    def test_file_structure_lists_the_chosen_files(self):
        listing = str(sample_package().file_structure(include="**/*.txt"))
        self.assertIn("note.txt", listing)
        self.assertNotIn("blob.bin", listing)

    def test_directory_is_what_describes_the_files(self):
        self.assertIsInstance(sample_package().file_structure(), Directory)

    def test_has_file_follows_folders(self):
        files: Directory = sample_package().file_structure()
        self.assertEqual([files.has_file(name) for name in ("data/note.txt", "note.txt")], [True, False])


class TestImporters(unittest.TestCase):
    def test_sys_importer_uses_the_ordinary_modules(self):
        self.assertIs(sys_importer.import_module("json"), json)

    def test_importer_is_the_abstract_base(self):
        self.assertIsInstance(sample_package(), Importer)
        with self.assertRaises(TypeError):
            Importer()

    def test_ordered_importer_takes_the_first_that_has_the_module(self):
        package = sample_package()
        ordered = OrderedImporter(package, sys_importer)
        self.assertIs(ordered.import_module("shapes"), package.import_module("shapes"))
        self.assertIs(ordered.import_module("platform"), platform)

    def test_get_name_finds_where_an_object_is_defined(self):
        package = sample_package()
        square = package.import_module("shapes").Square
        self.assertEqual(package.get_name(square), ("shapes", "Square"))

    def test_obj_not_found_error_is_for_an_object_that_no_module_has(self):
        with self.assertRaises(ObjNotFoundError):
            sys_importer.get_name(sample_package().import_module("shapes").Square)

    def test_obj_mismatch_error_is_for_another_object_of_the_same_name(self):
        with self.assertRaises(ObjMismatchError):
            sample_package().get_name(sample_package().import_module("shapes").Square)


if __name__ == "__main__":
    unittest.main()
