"""Invents calls of an API from its signature, from calls that were recorded, and from a few fixtures.

`search` tries them on the CPU and keeps the telling ones. Nothing here knows the answer of any API.
"""
