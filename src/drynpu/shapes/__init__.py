"""Shapes-only runs, in which large floating-point tensors hold no data. Only such a run imports the modules here.

`native/` takes over the CPU's kernels. It asks `outlines` for the shapes that torch's meta kernels get wrong, and
`assumptions` for what would depend on the missing data.
"""
