"""Which values and code count as the same."""

import importlib
import os
import subprocess
import sys

import pytest

from curator_exec import ProcessingStage, SpecError, stage
from curator_exec.toolkit import fingerprint
from curator_exec_stages import DocumentBatch, DocumentFilter, DocumentReader

IMPORTS = """
import argparse, collections, dataclasses, enum, functools, logging, operator, random, re, threading, types
import numpy as np
import pyarrow as pa
"""
# Each script defines `f`, and holds two alternatives in the form <<one|other>>.
SCRIPTS = {
    "options": "args = argparse.Namespace(limit=<<1|2>>); f = lambda t: t[: args.limit]",
    "bound pattern": "f = re.compile('<<a|b>>').fullmatch",
    "getter": "f = operator.itemgetter(<<0|1>>)",
    "order of a dict": "swaps = <<{'a': 1, 'b': 2}|{'b': 2, 'a': 1}>>; f = lambda: list(swaps)",
    "list or tuple": "kind = <<[1]|(1,)>>; f = lambda: kind",
    "factory": "counts = collections.defaultdict(<<int|list>>); f = lambda key: counts[key]",
    "filled container": "known = {'a': <<1|2>>}; f = lambda key: known.setdefault(key, 0)",
    "counter": "n = <<0|5>>\ndef f():\n global n\n n += 1\n return n",
    "seed": "rng = random.Random(<<1|2>>); f = lambda: rng.random()",
    "array": "weights = np.arange(5000) * <<1|2>>; f = lambda: weights",
    "table": "table = pa.table({'a': [<<1|2>>]}); f = lambda: table",
    "library function": "from <<math|cmath>> import sqrt; f = lambda n: sqrt(n)",
    "order of lambdas": "f = [<<lambda n: n + 1, lambda n: n * 2|lambda n: n * 2, lambda n: n + 1>>]",
    "order of closures": "make = lambda k: lambda n: n**k\nf = [make(k) for k in <<(2, 3)|(3, 2)>>]",
    "order of parameters": "def f(<<a, b|b, a>>): return a - b",
    "keyword": "f = lambda g: g(<<a|b>>=1)",
    "reach of a try": "def f(a):\n <<a.x\n try:|try:\n  a.x>>\n  a.y\n except OSError: pass",
    "function attribute": "def f(): return f.limit\nf.limit = <<1|2>>",
    "special method": "class A:\n def __contains__(self, n): return n > <<1|2>>\nf = A()",
    "slots": "class A:\n __slots__ = ('n',)\nf = A(); f.n = <<1|2>>",
    "uncompared field": "@dataclasses.dataclass\nclass A:\n n: int = dataclasses.field(compare=False)\nf = A(<<1|2>>)",
    "attribute like a setting": "class A:\n labels = ['<<a|b>>']\nf = A()",
    "enum": "class A(enum.Enum):\n X = <<1|2>>\nf = lambda: A.X.value",
    "cached function": "@functools.cache\ndef g(): return <<1|2>>\nf = lambda: g()",
    "dispatch": "f = functools.singledispatch(lambda n: 0); f.register(int, lambda n: <<1|2>>)",
    "cycle": "f = types.SimpleNamespace(n=<<1|2>>, lock=threading.Lock(), log=logging.getLogger('a')); f.me = f",
    "resume_key": "class A:\n def resume_key(self): return self.n\nf = A(); f.n = <<1|2>>; f.noise = random.random()",
    "shared generator": "from random import choice\nf = lambda: choice('<<ab|bc>>')",
    "set of words": "words = {'a', 'b', 'c', '<<d|e>>'}; f = lambda w: w in words or w in {'x', 'y', 'z'}",
}


def digests(which):
    found = {}
    for name, script in SCRIPTS.items():
        before, choices, after = script.replace(">>", "<<").split("<<")
        module = {"__name__": "__main__"}
        exec(IMPORTS + before + choices.split("|")[which] + after, module)
        found[name] = fingerprint(module["f"])
    return found


def test_whatever_can_change_a_result_changes_the_fingerprint():
    first, second = digests(0), digests(1)
    assert [name for name in SCRIPTS if first[name] == second[name]] == []


def test_a_fingerprint_is_the_same_in_another_process():
    code = f"import runpy; print(runpy.run_path({__file__!r})['digests'](0))"
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{digests(0)}\n"


@pytest.mark.parametrize(
    "use",
    [
        "import rules\ndef f(n): return n * rules.limits.FACTOR",
        "import rules\ndef f(n): return n * getattr(rules.limits, 'FACTOR')",
        "def f(n):\n from rules import limits\n return n * limits.FACTOR",
        "def f(n):\n import rules\n return n * rules.limits.FACTOR",
    ],
)
def test_a_value_in_another_module_of_the_users_counts(write, resume, use):
    write("rules/__init__.py", "from . import limits")
    write("job.py", use)
    for factor in (2, 3):
        write("rules/limits.py", f"FACTOR = {factor}")
        step = stage(importlib.import_module("job").f)
        assert resume(step).outputs == [factor]
        assert resume(step).sources_skipped == 1


class Scale(ProcessingStage):
    def __init__(self, factor, note=""):
        self._factor, self.note = factor, note

    def process(self, task):
        return task * self._factor


def test_private_attributes_and_env_are_arguments(resume):
    resume(Scale(2).with_(env={"LEVEL": "1"}))
    with pytest.raises(
        SpecError, match=r"_factor was 2 and now is 3; .*env\['LEVEL'\] was '1' and now is absent"
    ):
        resume(Scale(3))


def test_params_has_the_last_word_unless_it_builds_on_the_inherited_one(resume):
    class Declared(Scale):
        def params(self):
            return {"version": 1}

    class WithoutNote(Scale):
        def params(self):
            return {name: value for name, value in super().params().items() if name != "note"}

    assert [resume(Declared(factor)).sources_skipped for factor in (2, 3)] == [0, 1]
    changed = (WithoutNote(2), WithoutNote(2, "other"), WithoutNote(3))
    assert [resume(step, on_change="redo").sources_skipped for step in changed] == [0, 1, 0]


def test_the_state_of_a_subclass_of_a_library_stage_counts(write, resume):
    class Numbers(DocumentReader):
        extensions = (".txt",)

        def __init__(self, path, count):
            super().__init__(path)
            self._count = count

        def read(self, file, path):
            yield from ({"text": "x" * n} for n in range(self._count))

    class LongEnough(DocumentFilter):
        def __init__(self, least):
            super().__init__()
            self._least = least

        def drop_reason(self, text):
            return "short" if len(text) < self._least else None

    write("a.txt", "text")
    for count, least in [(5, 1), (5, 3), (9, 3)]:
        result = resume(Numbers("a.txt", count), LongEnough(least), inputs=None, on_change="redo")
        assert sum(map(DocumentBatch.__len__, result.outputs)) == count - least


def test_what_cannot_be_seen_into_is_named_at_once_and_counts_as_changed(write, resume):
    script = "import sqlite3\nfrom curator_exec.toolkit import untracked\ndb = %s\ndef f(n): return db and n"
    write("job.py", script % "sqlite3.connect(':memory:', check_same_thread=False)")
    job = importlib.import_module("job")
    runs = [resume(stage(job.f)) for _ in range(2)]
    assert [run.sources_skipped for run in runs] == [0, 0]
    for run in runs:
        assert "db in f holds an object of type Connection" in run.notes[0]
        assert "untracked" in run.notes[0]
    job.untracked(job.db)
    assert [resume(stage(job.f)).sources_skipped for _ in range(2)] == [0, 1]
    job.db.close()
