"""datatrove's half of versus_datatrove.py, which runs it in an environment of its own.

Usage: datatrove_side.py JOB.json RESULTS.json
"""

import contextlib
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.filters import c4_filters, gopher_quality_filter, gopher_repetition_filter

# A change to the text, or a function of one of datatrove's modules and what stands in for it.
Change = Callable[[str], str] | tuple[Any, str, Callable[..., Any]]


def verdict(step: Any, text: str) -> tuple[str | None, str | None]:
    """The reason for which `step` drops `text`, or else the text that it keeps."""
    document = Document(text=text, id="0")
    result = step.filter(document)
    return (None, document.text) if result is True else (result[1], None)


def sign(step: MinhashDedupSignature, text: str) -> None:
    """Compute a text's MinHash signature, and write nothing."""
    if (shingles := step.get_shingles(text)).size:
        step.get_signature(shingles)


def timed(work: Callable[[Any, str], Any], step: Any, texts: list[str]) -> tuple[float, list[Any]]:
    for text in texts[-20:]:  # Loads the tokenizer, off the clock.
        work(step, text)
    start = time.process_time()
    results = [work(step, text) for text in texts]
    return time.process_time() - start, results


def trimmed(text: str) -> str:
    return "\n".join(line.strip() for line in text.splitlines()).strip()


def top_gram_if_it_recurs(grams: list[str]) -> int:
    [(gram, times)] = Counter(grams).most_common(1)
    return len(gram) * times if times > 1 else 0


def suspects(job: Any) -> dict[str, dict[str, Change]]:
    """For each filter, the known causes of disagreement, each as the change that would remove it."""
    spaced_marks = {ord(mark): f" {mark} " for mark in job["marks"]}
    sentence_break = re.compile(job["sentence_break"])

    def words_and_marks(text: str, _language: str) -> list[str]:
        return text.translate(spaced_marks).split()

    return {
        "Gopher quality": {
            "word splitting": (gopher_quality_filter, "split_into_words", lambda text, _: text.split()),
        },
        "Gopher repetition": {
            "white space at line ends": trimmed,
            "an n-gram that occurs once": (
                gopher_repetition_filter,
                "find_top_duplicate",
                top_gram_if_it_recurs,
            ),
            "word splitting": (gopher_repetition_filter, "split_into_words", words_and_marks),
        },
        "C4": {
            "typographic quotes": (c4_filters, "END_PUNCTUATION", (*c4_filters.END_PUNCTUATION, *"”“’‘")),
            "white space beside a citation": lambda text: c4_filters.CITATION_REGEX.sub("", text),
            "sentence splitting": (
                c4_filters,
                "split_into_sentences",
                lambda line, _: sentence_break.split(line),
            ),
        },
        "FineWeb": {"white space at line ends": trimmed},
    }


def cause(step: Any, text: str, ours: list[Any], changes: dict[str, Change]) -> str:
    """The change that makes `step` agree with our verdict on `text`."""
    for names in [*([name] for name in changes), list(changes)]:
        with contextlib.ExitStack() as patches:
            changed = text
            for change in map(changes.__getitem__, names):
                if isinstance(change, tuple):
                    patches.enter_context(mock.patch.object(*change))
                else:
                    changed = change(changed)
            if agrees(verdict(step, changed), ours):
                return names[0] if len(names) == 1 else "several of these together"
    return "unexplained"


def agrees(theirs: tuple[str | None, str | None], ours: list[Any]) -> bool:
    """Whether both drop or both keep a text and, where we rewrite it, keep the same."""
    reason, rewritten = ours
    return (theirs[0] is None) == (reason is None) and rewritten in (None, theirs[1])


def main(source: Path, target: Path) -> None:
    job = json.loads(source.read_bytes())
    texts, changes = job["texts"], suspects(job)
    results: dict[str, Any] = {}
    for name, step in {
        "Gopher quality": filters.GopherQualityFilter(),
        "Gopher repetition": filters.GopherRepetitionFilter(),
        "C4": filters.C4QualityFilter(),
        "FineWeb": filters.FineWebQualityFilter(),
    }.items():
        seconds, verdicts = timed(verdict, step, texts)
        causes = [
            None if agrees(theirs, ours) else cause(step, text, ours, changes[name])
            for text, theirs, ours in zip(texts, verdicts, job["verdicts"][name], strict=True)
        ]
        results[name] = {"seconds": seconds, "reasons": [reason for reason, _ in verdicts], "causes": causes}
        print(f"datatrove: {name} done", file=sys.stderr)
    seconds, _ = timed(sign, MinhashDedupSignature(str(target.parent)), texts)
    results["MinHash signatures"] = {"seconds": seconds}
    target.write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
