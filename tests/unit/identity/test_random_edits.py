"""After any series of edits, a resumed or cached run gives what a clean one gives, or is refused."""

import json
import random
import runpy
from pathlib import Path

import pytest

from curator_exec import Pipeline, SpecError

SCRIPT = """
import argparse, functools, re
from pathlib import Path
from curator_exec import PathUse, ProcessingStage
from curator_exec_stages import *
import helpers

args = argparse.Namespace(width={width})
SWAPS = {swaps}
seen = {seen}

class Block(ProcessingStage):
    least = {least}

    def __init__(self, path, suffix):
        self.path, self._suffix = path, suffix

    def process(self, batch):
        blocked = Path(self.path).read_text().split()
        kept = batch.filter([len(text) >= self.least and text not in blocked for text in batch.column("text")])
        return kept.with_column("text", [text + self._suffix for text in kept.column("text")])

def swapped(text):
    for old, new in SWAPS.items():
        text = text.replace(old, new)
    return text

def ask(row, style):
    seen.setdefault("mark", "")
    prompts = "".join(sorted(file.read_text() for file in Path("prompts").iterdir()))
    return {{"text": style(prompts + swapped(row["text"]))[: args.width] + seen["mark"] + helpers.ending()}}

def stages(out, cache):
    return [
        JsonlReader("raw"),
        FunctionFilter(re.compile({pattern!r}).search),
        Block("blocked.txt", {suffix!r}),
        {barrier}
        MapRows(functools.partial(ask, style={style}), cache_dir=cache),
        WordCountFilter(min_words={words}),
        JsonlWriter(out),
    ]
"""
CHOICES = {
    "width": [9, 14, 40],
    "swaps": [{"e": "i", "i": "o"}, {"i": "o", "e": "i"}, {}],
    "seen": [{}, {"mark": "!"}],
    "least": [1, 5],
    "pattern": ["r", "[ae]", "."],
    "suffix": ["", " too"],
    "barrier": ["", "ExactDedup(),"],
    "style": ["str.upper", "str.title", "lambda text: text", "lambda text: text[::-1]"],
    "words": [0, 1],
}
FILES = {
    "blocked.txt": ["", "pier", "ferry", "pier ferry"],
    "prompts/a.txt": ["Rate ", "Name "],
    "prompts/b.txt": [None, "it "],
    "helpers.py": ["def ending(): return '.'", "def ending(): return '?'"],
    "raw/a.jsonl": ['{"text": "pier"}\n{"text": "harbour"}\n', '{"text": "harbour"}\n{"text": "tide"}\n' * 2],
    "raw/b.jsonl": ['{"text": "ferry"}\n{"text": "bridge"}\n', '{"text": "bridge"}\n'],
}


def rows_in(folder):
    return [
        json.loads(line)
        for file in sorted(Path(folder).glob("*.jsonl"))
        for line in file.read_text().splitlines()
    ]


@pytest.mark.parametrize("seed", range(2))
def test_reused_work_is_never_stale(write, seed):
    rng, options = random.Random(seed), CHOICES | FILES
    chosen = {name: rng.choice(values) for name, values in options.items()}
    edits, was_reused = [None, None, *rng.sample(sorted(options), len(options))], False
    for step, edited in enumerate(edits):
        if edited:
            chosen[edited] = rng.choice([value for value in options[edited] if value != chosen[edited]])
        for name in FILES:
            if chosen[name] is None:
                Path(name).unlink(missing_ok=True)
            elif name == edited or not step:
                write(name, chosen[name])
        values = {name: chosen[name] for name in CHOICES}
        stages = runpy.run_path(write("job.py", SCRIPT.format(**values)), run_name="__main__")["stages"]
        Pipeline("p", stages(f"clean/{step}", None)).run(backend="local")
        reusing = Pipeline("p", stages("out", "cache"))
        try:
            result = reusing.run(backend="local", checkpoint_dir="state")
        except SpecError as refusal:
            assert edited in ("pattern", "suffix", "barrier", "style", "words"), refusal  # noqa: PT017
            result = reusing.run(backend="local", checkpoint_dir="state", on_change="redo")
        assert rows_in("out") == rows_in(f"clean/{step}"), f"stale after an edit of {edited}"
        was_reused |= edited is None and result.sources_skipped == 2
    assert was_reused
