"""Keeps a shapes-only run away from real checkpoints, and stops a job. It starts with Python, so it needs no torch."""
