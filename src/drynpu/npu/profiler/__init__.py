"""`torch_npu.profiler` and `mstx`, over torch's profiler. Every time is the host's.

`profile` follows a `schedule`, and drives a `session`. That makes a `recording` of `events`, saves it in one of the
vendor's `folders`, and renders it as a `trace`, as `tables` or as a `memory_timeline`.
"""
