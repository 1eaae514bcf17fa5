"""What a resumed run notices about edited code, and what it does about it."""

import os
import textwrap

import pytest

from curator_exec import Pipeline, SpecError, stage

SCRIPT = """
import functools, re
from curator_exec import ProcessingStage, stage
from curator_exec.toolkit import untracked

LIMIT = 3
PATTERN = re.compile("a")
seen = untracked([])
BLOCKED = set()

def helper(n, step=1):
    return n + step

def make(factor):
    def scale(n):
        seen.append(n)
        BLOCKED.add(-1)
        n = 1 if n in BLOCKED else n
        return min(helper(n) * factor, LIMIT) + len(PATTERN.findall("ab"))
    return scale

class Base(ProcessingStage):
    offset = 0
    def shift(self, n):
        return n + self.offset

class Shift(Base):
    retries = 0
    def process(self, n):
        return self.shift(n)

stages = [stage(make(2)), Shift(), stage(lambda n: n + 10)]
"""


@pytest.fixture
def run(tmp_path):
    def run(script, **options):
        module = {"__name__": "__main__"}
        exec(textwrap.dedent(script), module)
        return Pipeline("p", module["stages"]).run(
            [0, 5], backend="local", checkpoint_dir=tmp_path, **options
        )

    assert run(SCRIPT).outputs == [13, 14]
    return run


@pytest.mark.parametrize(
    ("old", "new", "named", "outputs"),
    [
        ("n + step", "n - step", "helper", [9, 14]),
        ("step=1", "step=0", "helper", [11, 14]),
        ("make(2)", "make(1)", "factor in make.scale", [12, 14]),
        ("LIMIT = 3", "LIMIT = 4", "LIMIT in make.scale", [13, 15]),
        ('compile("a")', 'compile("[ab]")', "PATTERN in make.scale", [14, 15]),
        ("n + self.offset", "n + 1 + self.offset", "Base.shift", [14, 15]),
        ("set()", "{5}", "BLOCKED in make.scale", [13, 14]),
        ("n + 10", "n * 10", "<lambda>", [30, 40]),
        ("n + 10", "n + 20", "<lambda>", [23, 24]),
    ],
)
def test_edited_code_is_redone_and_named(run, old, new, named, outputs):
    edited = SCRIPT.replace(old, new)
    result = run(edited)
    assert (result.outputs, result.sources_skipped) == (outputs, 0)
    assert any(named in note for note in result.notes)
    assert run(edited).sources_skipped == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 3", "\n\n# A comment.\nLIMIT = 3"),
        ("    return n + step", '    """Now documented."""\n    return (\n        n\n        + step\n    )'),
        ("untracked([])", "untracked([7])"),
        ("retries = 0", "retries = 2"),
        ("def helper", "def unused():\n    pass\n\ndef helper"),
    ],
    ids=["line numbers", "docstring and layout", "an untracked list", "a setting", "unused code"],
)
def test_other_edits_are_no_change(run, old, new):
    result = run(SCRIPT.replace(old, new))
    assert (result.sources_skipped, result.notes) == (2, [])


def test_keep_accepts_the_old_work_for_good(run):
    edited = SCRIPT.replace("n + step", "n - step")
    assert run(edited, on_change="keep").sources_skipped == 2
    assert run(edited).sources_skipped == 2


def test_another_list_of_stages_can_only_be_redone(run):
    edited = SCRIPT.replace("Shift(), ", "")
    with pytest.raises(SpecError, match='on_change="redo"'):
        run(edited, on_change="keep")
    assert run(edited, on_change="redo").outputs == [13, 14]


def test_a_link_that_points_elsewhere_is_a_new_input(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
        os.utime(tmp_path / name, ns=(0, 0))
    pipeline, link = Pipeline("p", [stage(lambda path: path.read_text())]), tmp_path / "latest"
    for name in "ab":
        link.unlink(missing_ok=True)
        link.symlink_to(name)
        assert pipeline.run([link], backend="local", checkpoint_dir=tmp_path / "state").outputs == [name]
