"""datatrove's half of versus_datatrove.py, which runs it in an environment of its own.

Usage: datatrove_side.py TEXTS.json RESULTS.json
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from datatrove.data import Document
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)


def judge(step: Any) -> Callable[[str], tuple[str | None, str]]:
    """A function from a text to the reason that `step` drops it (None keeps it) and the text afterwards."""

    def verdict(text: str) -> tuple[str | None, str]:
        document = Document(text=text, id="0")
        result = step.filter(document)
        return (None if result is True else result[1]), document.text

    return verdict


def signer(scratch: Path) -> Callable[[str], None]:
    """A function that computes a text's MinHash signature, and writes nothing."""
    step = MinhashDedupSignature(str(scratch))

    def sign(text: str) -> None:
        if (shingles := step.get_shingles(text)).size:
            step.get_signature(shingles)

    return sign


def trimmed(text: str) -> str:
    """`text` with plain line ends, and no white space around its lines."""
    return "\n".join(line.strip() for line in text.splitlines()).strip()


def main(source: Path, target: Path) -> None:
    texts = json.loads(source.read_bytes())
    steps: dict[str, Callable[[str], Any]] = {
        "Gopher quality": judge(GopherQualityFilter()),
        "Gopher repetition": judge(GopherRepetitionFilter()),
        "C4": judge(C4QualityFilter()),
        "FineWeb": judge(FineWebQualityFilter()),
        "MinHash signatures": signer(target.parent),
    }
    results = {}
    for name, step in steps.items():
        for text in texts[-20:]:  # Loads the tokenizer, off the clock.
            step(text)
        start = time.process_time()
        verdicts = [step(text) for text in texts]
        seconds = time.process_time() - start
        # Off the clock: which drops are owed to nothing but white space at the ends of lines?
        dropped = [row for row, verdict in enumerate(verdicts) if verdict and verdict[0]]
        kept_if_trimmed = [row for row in dropped if step(trimmed(texts[row]))[0] is None]
        results[name] = {"seconds": seconds, "verdicts": verdicts, "kept_if_trimmed": kept_if_trimmed}
        print(f"datatrove: {name} done", file=sys.stderr)
    target.write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
