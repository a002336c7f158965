"""Finds how a test suite covers an API by reading the suite's source and torch's, importing neither.

`scan` reduces a file to `facts`, `index` caches them, `resolve` works out what a name stands for, and
`coverage` follows an API to the tests that assert on it.
"""
