"""Tells a user's own modules from installed ones."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig

OUR_PACKAGES = ("curator_exec", "curator_exec_backends", "curator_exec_stages")


@functools.cache
def installed_folders() -> tuple[str, ...]:
    """The prefixes of the paths of the standard library and of installed packages."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += (entry for entry in sys.path if os.path.basename(entry) in ("site-packages", "dist-packages"))
    return tuple(os.path.join(f, "") for f in (*folders, *site.getsitepackages(), site.getusersitepackages()))
