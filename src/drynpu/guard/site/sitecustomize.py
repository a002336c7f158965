"""Starts the guard in each Python of a shapes-only run, and then the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
runpy.run_path(os.path.join(_HERE, "..", "..", "overlay", "_drynpu_overlay.py"))["import_drynpu"]()
importlib.import_module("drynpu.guard.watch").install()
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
