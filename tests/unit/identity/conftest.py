import sys
import textwrap
from pathlib import Path

import pytest

from curator_exec import Pipeline


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Works in an empty folder, from which modules can be imported, and writes files there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget_modules():
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
        forget_modules()
        return name

    yield write
    forget_modules()


@pytest.fixture
def resume(write):
    def resume(*stages, inputs=(1,), **options):
        return Pipeline("p", stages).run(inputs, backend="local", checkpoint_dir="state", **options)

    return resume
