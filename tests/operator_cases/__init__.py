"""For every recorded operator: arguments, and a second, naive formula that takes them on the host in float64."""

# ruff: noqa: F401
from operator_cases import caches, experts, quantised, serving, training
from operator_cases.common import attention, int4, ints, randn, to_double, to_int8, to_npu, unpack

CASES = [case for family in (training, experts, quantised, caches, serving) for case in family.CASES]
