"""Carries the refusal of outbound connections into the Pythons that a check starts."""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
runpy.run_path(os.path.join(os.path.dirname(_HERE), "sandbox.py"))["refuse_connections"]()
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(sys.modules.setdefault("_sitecustomize", importlib.util.module_from_spec(_hidden)))
