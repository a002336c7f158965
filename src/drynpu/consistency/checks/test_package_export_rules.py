# mypy: ignore-errors
"""Checks how torch.package decides what goes into a package. None of this involves a device."""

import io
import pathlib
import sys
import tempfile
import unittest

from torch.package import EmptyMatchError, GlobGroup, PackageExporter, PackageImporter, PackagingError

LIBRARY = "packaged_library"


class PackagingTestCase(unittest.TestCase):
    """Exports the module `app`, which imports a library that is on the path."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.source = pathlib.Path(folder.name, f"{LIBRARY}.py")
        self.source.write_text("def answer():\n    return 42\n")
        sys.path.insert(0, folder.name)
        self.addCleanup(sys.path.remove, folder.name)
        self.addCleanup(sys.modules.pop, LIBRARY, None)
        self.buffer = io.BytesIO()
        self.exporter = PackageExporter(self.buffer)

    def save_app(self):
        self.exporter.save_source_string("app", f"import {LIBRARY} as library")

    def load(self, module):
        self.exporter.close()
        return PackageImporter(io.BytesIO(self.buffer.getvalue())).import_module(module)


class TestRules(PackagingTestCase):
    def test_intern_copies_the_module_into_the_package(self):
        self.exporter.intern(LIBRARY)
        self.save_app()
        library = self.load("app").library
        self.assertEqual(library.answer(), 42)
        self.assertIsNot(library, sys.modules[LIBRARY])

    def test_extern_leaves_the_module_outside(self):
        self.exporter.extern(LIBRARY)
        self.save_app()
        self.assertIs(self.load("app").library, sys.modules[LIBRARY])

    def test_mock_puts_a_stub_in_its_place(self):
        self.exporter.mock(LIBRARY)
        self.save_app()
        answer = self.load("app").library.answer
        with self.assertRaisesRegex(NotImplementedError, "was mocked out"):
            answer()

    def test_deny_fails_the_export(self):
        self.exporter.deny(LIBRARY)
        self.save_app()
        with self.assertRaisesRegex(PackagingError, "denied by a pattern"):
            self.exporter.close()

    def test_packaging_error_names_a_module_that_no_rule_matches(self):
        self.save_app()
        with self.assertRaisesRegex(PackagingError, LIBRARY):
            self.exporter.close()

    def test_empty_match_error_names_a_rule_that_had_to_match(self):
        self.exporter.extern("unused.*", allow_empty=False)
        with self.assertRaisesRegex(EmptyMatchError, "unused"):
            self.exporter.close()

    def test_glob_group_matches_whole_segments(self):
        group = GlobGroup(["app.*", "vendor.**"], exclude="vendor.tests")
        names = ["app.model", "app.model.layers", "application", "vendor.a.b", "vendor.tests"]
        self.assertEqual([name for name in names if group.matches(name)], ["app.model", "vendor.a.b"])

    def test_matches_needs_the_whole_name(self):
        self.assertEqual([GlobGroup("app*").matches(name) for name in ("apple", "app.le")], [True, False])


class TestListings(PackagingTestCase):
    def test_interned_modules(self):
        self.exporter.intern(LIBRARY)
        self.save_app()
        self.assertEqual(self.exporter.interned_modules(), ["app", LIBRARY])

    def test_externed_modules(self):
        self.exporter.extern(LIBRARY)
        self.save_app()
        self.assertEqual(self.exporter.externed_modules(), [LIBRARY])

    def test_mocked_modules(self):
        self.exporter.mock(LIBRARY)
        self.save_app()
        self.assertEqual(self.exporter.mocked_modules(), [LIBRARY])

    def test_denied_modules(self):
        self.exporter.deny(LIBRARY)
        self.save_app()
        self.assertEqual(self.exporter.denied_modules(), [LIBRARY])

    def test_get_rdeps_names_the_importers_of_a_module(self):
        self.save_app()
        self.assertEqual(self.exporter.get_rdeps(LIBRARY), ["app"])
        self.assertEqual(self.exporter.get_rdeps("unrelated"), [])


class TestHooks(PackagingTestCase):
    def test_register_extern_hook(self):
        names = []
        self.exporter.register_extern_hook(lambda _, name: names.append(name))
        self.exporter.extern(LIBRARY)
        self.save_app()
        self.exporter.close()
        self.assertEqual(names, [LIBRARY])

    def test_register_mock_hook(self):
        names = []
        self.exporter.register_mock_hook(lambda _, name: names.append(name))
        self.exporter.mock(LIBRARY)
        self.save_app()
        self.exporter.close()
        self.assertEqual(names, [LIBRARY])


class TestSavingCode(PackagingTestCase):
    def test_save_module(self):
        self.exporter.save_module(LIBRARY)
        self.assertEqual(self.load(LIBRARY).answer(), 42)

    def test_save_source_file(self):
        self.exporter.save_source_file("renamed", str(self.source))
        self.assertEqual(self.load("renamed").answer(), 42)

    def test_save_source_string(self):
        self.exporter.save_source_string("app", "ANSWER = 6 * 7")
        self.assertEqual(self.load("app").ANSWER, 42)


if __name__ == "__main__":
    unittest.main()
