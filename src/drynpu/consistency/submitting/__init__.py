"""Writes the test that a contributor hands in."""
