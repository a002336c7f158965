"""Checks one API on the npu against the CPU.

`comparing` holds two traces of a call against each other, `limits` knows the card's documented limits, and `convicting`
tries a difference again before it is believed. `recorded` does so for the calls that tests and examples make, and
`invented` for calls that were made up. `tests` says whose fault a failed test is, and `files` judges a whole file.
"""
