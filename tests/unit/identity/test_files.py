"""The files and folders that a stage or an input names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from curator_exec import PathUse, ProcessingStage, claim_output, stage, storage
from curator_exec.toolkit import untracked


def stage_of(expression, prelude=""):
    module = {"__name__": "__main__", "__file__": os.path.abspath("job/job.py")}
    exec(f"import glob, os\nfrom pathlib import Path\n{prelude}\ndef read(n): return {expression}", module)
    return stage(module["read"])


@pytest.mark.parametrize(
    ("expression", "prelude"),
    [
        ("Path('job/lists/a.txt').read_text()", ""),
        ("LIST.read_text()", "LIST = Path('job/lists/a.txt').absolute()"),
        ("next(LISTS.iterdir()).read_text()", "LISTS = Path('job/lists')"),
        ("(ROOT / 'lists' / 'a.txt').read_text()", "ROOT = Path('job')"),
        ("Path(os.path.join(ROOT, 'lists', 'a.txt')).read_text()", "ROOT = 'job'"),
        ("Path(f'{ROOT}/lists/{chr(97)}.txt').read_text()", "ROOT = 'job'"),
        ("Path(TEMPLATE.format('a')).read_text()", "TEMPLATE = 'job/lists/{}.txt'"),
        ("Path(glob.glob('job/*/*.txt')[0]).read_text()", ""),
        ("(Path(__file__).parent / 'lists/a.txt').read_text()", ""),
        ("Path(args.list).read_text()", "import argparse; args = argparse.Namespace(list='job/lists/a.txt')"),
    ],
)
def test_an_edited_file_is_noticed_however_it_is_named(write, resume, expression, prelude):
    step = stage_of(expression, prelude)
    write("job/lists/a.txt", "old")
    assert resume(step).outputs == ["old"]
    write("job/lists/a.txt", "old")
    write("job/notes.md", "Not read by anything.")
    assert resume(step).sources_skipped == 1
    status = os.stat("job/lists/a.txt")
    os.utime(write("job/lists/a.txt", "new"), ns=(status.st_atime_ns, status.st_mtime_ns))
    result = resume(step)
    assert result.outputs == ["new"]
    assert "which stage 'read' (FunctionStage) names, has changed" in result.notes[0]


def test_a_file_that_appears_or_is_filled_between_runs_is_noticed(write, resume):
    step = stage_of("Path('extra.txt').read_text() if os.path.exists('extra.txt') else 'absent'")
    assert resume(step).outputs == ["absent"]
    for text in ("", "word"):
        write("extra.txt", text)
        assert resume(step).outputs == [text]


def test_a_file_that_is_edited_during_a_run_is_noticed(write, resume):
    def inputs():
        yield 1
        write("blocked.txt", "new")

    write("blocked.txt", "old")
    step = stage_of("Path('blocked.txt').read_text()")
    resume(step, inputs=inputs())
    result = resume(step)
    assert (result.outputs, result.sources_skipped) == (["new"], 0)


def test_separators_and_field_names_name_no_folder(write, resume):
    step = stage_of("n['text'].split('.')[0].split('/')")
    for number in range(2):
        write(f"text/{number}.txt", "more")
        assert resume(step, inputs=[{"text": "a/b.c"}]).sources_skipped == number


def test_what_a_run_writes_itself_is_no_change(write, resume):
    class Save(ProcessingStage):
        def process(self, task):
            Path("saved", str(task)).write_text("row")
            claim_output(str(task))
            return task

    def log(n):
        for name in ("new.log", old_log):
            with open(name, "a") as file:
                file.write("called\n")
        return n

    write("saved/0", "from an earlier run")
    old_log = untracked(write("old.log", "earlier\n"))
    skipped = [resume(stage(log), Save(), inputs=range(n)).sources_skipped for n in (1, 2, 3)]
    assert skipped == [0, 1, 2]


def test_what_a_killed_run_wrote_is_no_change(write):
    script = """
        import os, sys
        from pathlib import Path
        from curator_exec import Barrier, Pipeline, stage

        @stage
        def save(n):
            Path("saved").mkdir(exist_ok=True)
            Path("saved", str(n)).write_text("row")
            return n

        class Gather(Barrier):
            def regroup(self, tasks):
                return os._exit(9) if sys.argv[1:] else tasks

        print(Pipeline("p", [save, Gather()]).run(range(3), backend="local", checkpoint_dir="state").sources_skipped)
    """
    command = [sys.executable, write("job.py", script)]
    assert subprocess.run([*command, "die"]).returncode == 9
    assert subprocess.check_output(command) == b"3\n"


class Declaring(ProcessingStage):
    def __init__(self, use):
        self._use = use

    def params(self):
        return {}

    def declared_paths(self):
        return [self._use]

    def process(self, task):
        return task


def test_a_declared_input_counts_in_any_store(store, resume):
    step = Declaring(PathUse((store / "model").path, "input", storage_options=store.options))
    skipped = []
    for weights in (b"old", None, b"new"):
        if weights:
            (store / "model/weights.bin").write(weights)
        skipped.append(resume(step).sources_skipped)
    assert skipped == [0, 1, 0]


def test_a_declared_input_that_the_driver_lacks_counts_as_changed(resume):
    runs = [resume(Declaring(PathUse("model", "input"))) for _ in range(2)]
    assert runs[1].sources_skipped == 0
    assert "model cannot be looked into, as it is not on the driver's machine" in runs[0].notes[0]


def test_a_source_stage_finds_new_files_without_redoing_the_old(write, resume):
    @stage
    def find(_):
        yield from sorted(Path("notes").iterdir())

    for number in range(2):
        write(f"notes/{number}.txt", "text")
        assert resume(find, stage(Path.read_text), inputs=None).sources_skipped == number


@pytest.mark.parametrize(
    "task",
    ["notes", Path("notes"), "notes/*/*.txt", {"folder": "notes"}, (3, Path("notes/sub/a.txt"))],
    ids=str,
)
def test_an_input_that_names_files_is_done_again_when_they_change(write, resume, task):
    write("notes/sub/a.txt", "old")
    assert [resume(stage(repr), inputs=[task]).sources_skipped for _ in range(2)] == [0, 1]
    write("notes/sub/a.txt", "newer")
    assert resume(stage(repr), inputs=[task]).sources_skipped == 0


def test_an_input_that_names_an_object_is_done_again_when_it_changes(resume, tmp_path):
    file = storage.locate(f"memory://{tmp_path.name}/a.txt")
    file.write(b"old")
    assert [resume(stage(str), inputs=[file.path]).sources_skipped for _ in range(2)] == [0, 1]
    file.write(b"newer")
    assert resume(stage(str), inputs=[file.path]).sources_skipped == 0
