# mypy: ignore-errors
"""Checks PackageExporter's dependency graph, ids, intern hooks and closing. None of them involves a device."""

import io
import math
import unittest

from torch.package import PackageExporter, PackageImporter, PackagingError


def read_back(buffer):
    return PackageImporter(io.BytesIO(buffer.getvalue()))


class TestPackageExporter(unittest.TestCase):
    def setUp(self):
        self.buffer = io.BytesIO()
        self.exporter = PackageExporter(self.buffer)

    def test_add_dependency_records_the_module(self):
        self.exporter.add_dependency("math")
        self.assertEqual(self.exporter.externed_modules(), ["math"])
        self.exporter.close()
        self.assertIs(read_back(self.buffer).import_module("math"), math)

    def test_add_dependency_on_a_missing_module_fails_the_export(self):
        self.exporter.add_dependency("no_such_module_anywhere")
        with self.assertRaisesRegex(PackagingError, "no_such_module_anywhere"):
            self.exporter.close()

    def test_all_paths_leaves_out_other_branches(self):
        # One-letter names, because torch takes each letter of the source for a module.
        for source, target in (("a", "b"), ("b", "c"), ("a", "d")):
            self.exporter.dependency_graph.add_edge(source, target)
        paths = self.exporter.all_paths("a", "c")
        self.assertIn('"a" -> "b"', paths)
        self.assertIn('"b" -> "c"', paths)
        self.assertNotIn('"d"', paths)

    def test_dependency_graph_string_is_the_whole_graph_in_dot(self):
        self.exporter.save_source_string("app", "import math\nimport json")
        graph = self.exporter.dependency_graph_string()
        self.assertTrue(graph.startswith("digraph G {"), graph)
        self.assertIn('"app" -> "math"', graph)
        self.assertIn('"app" -> "json"', graph)

    def test_get_unique_id_counts_within_one_package(self):
        self.assertEqual([self.exporter.get_unique_id() for _ in range(3)], ["0", "1", "2"])
        self.assertEqual(PackageExporter(io.BytesIO()).get_unique_id(), "0")

    def test_register_intern_hook_calls_hooks_in_order(self):
        calls = []
        self.exporter.register_intern_hook(lambda exporter, name: calls.append((1, exporter, name)))
        self.exporter.register_intern_hook(lambda exporter, name: calls.append((2, exporter, name)))
        self.exporter.save_source_string("app", "import math")
        self.exporter.close()
        self.assertEqual(calls, [(1, self.exporter, "app"), (2, self.exporter, "app")])

    def test_register_intern_hook_gives_a_handle_that_removes_it(self):
        removed, kept = [], []
        handle = self.exporter.register_intern_hook(lambda _, name: removed.append(name))
        self.exporter.register_intern_hook(lambda _, name: kept.append(name))
        handle.remove()
        self.exporter.save_source_string("app", "ANSWER = 1")
        self.exporter.close()
        self.assertEqual((removed, kept), ([], ["app"]))

    def test_close_writes_the_package(self):
        self.exporter.save_source_string("app", "ANSWER = 42")
        self.exporter.close()
        self.assertEqual(read_back(self.buffer).import_module("app").ANSWER, 42)

    def test_close_twice_is_an_error(self):
        self.exporter.close()
        with self.assertRaisesRegex(AssertionError, "already exists in this archive"):
            self.exporter.close()


if __name__ == "__main__":
    unittest.main()
