"""The vendor can wrap `os.getenv` to log it, and libraries undo that with these names. drynpu never wraps it."""

import os

_installed = False
_orig_getenv, _orig_environ_get = os.getenv, os.environ.get
