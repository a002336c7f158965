"""Applies `drynpu.ascend.rules`: the native core screens every call, and only a match reaches Python."""
