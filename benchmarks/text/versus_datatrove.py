"""Speed of the text filters and of MinHash signatures beside datatrove's, and how often the filters agree.

    python benchmarks/text/versus_datatrove.py FOLDER_OF_JSONL

datatrove runs in an environment of its own, which is built on the first run. Exits with 1 if any step is
less than 10 times as fast as datatrove's.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import curator_exec_stages as stages
from curator_exec import CuratorError
from curator_exec_stages import DocumentBatch
from curator_exec_stages._base.words import SENTENCE_BREAK
from curator_exec_stages._dedup.minhash import shingled, signatures
from curator_exec_stages._filters.gopher_repetition import _MARKS

HERE = Path(__file__).resolve().parent
PEER = ["datatrove==0.10.1", "spacy", "xxhash<4", "regex", "tokenizers"]
TARGET = 10
BATCH_ROWS = 500
MINHASH = "MinHash signatures"
FILTERS: dict[str, Any] = {
    "Gopher quality": stages.GopherQualityFilter(),
    "Gopher repetition": stages.GopherRepetitionFilter(),
    "C4": stages.C4Filter(),
    "FineWeb": stages.FineWebFilter(),
}
OURS_ONLY = [
    stages.WordCountFilter(min_words=50, max_words=100_000),
    stages.LanguageFilter(),
    stages.UnicodeRepair(),
    stages.EmailRedactor(),
    stages.PhoneRedactor(),
]


def read_texts(folder: Path) -> list[str]:
    """The texts of the folder's JSONL files, less the null and blank ones, which datatrove cannot judge."""
    texts = []
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as lines:
            texts += [json.loads(line).get("text") for line in lines if line.strip()]
    return [text for text in texts if isinstance(text, str) and text.strip()]


def peer_python(folder: Path) -> Path:
    """The interpreter of an environment that has datatrove. Builds it unless it is there already."""
    python = folder / "bin" / "python"
    check = "import importlib.metadata as m; assert m.version('datatrove') == '0.10.1'; m.version('spacy')"
    if python.exists() and subprocess.run([python, "-c", check], capture_output=True).returncode == 0:
        return python
    print(f"Installing datatrove into {folder}", file=sys.stderr)
    uv = shutil.which("uv")
    if not python.exists():
        create = [uv, "venv", "--python", sys.executable] if uv else [sys.executable, "-m", "venv"]
        subprocess.run([*create, str(folder)], check=True)
    install = [uv, "pip", "install", "--python", str(python)] if uv else [str(python), "-m", "pip", "install"]
    subprocess.run([*install, "--quiet", *PEER], check=True)
    return python


def our_verdicts(stage: Any, texts: list[str]) -> list[tuple[str | None, str | None]]:
    """For each text: the reason for which `stage` drops it, and the text that it keeps if it rewrites any."""
    judged, reasons = stage._judge(DocumentBatch({"text": text} for text in texts), texts, None)
    rewrites = isinstance(stage, stages.C4Filter)
    return [
        (reason, text if rewrites and reason is None else None)
        for reason, text in zip(reasons, judged.column("text"), strict=True)
    ]


def run_peer(python: Path, texts: list[str], verdicts: Any) -> Any:
    """datatrove's times and verdicts. It gets our verdicts and splitting rules, to find why they differ."""
    job = {"texts": texts, "verdicts": verdicts, "marks": _MARKS, "sentence_break": SENTENCE_BREAK}
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "job.json"), Path(scratch, "results.json")
        source.write_text(json.dumps(job))
        subprocess.run([python, HERE / "datatrove_side.py", source, target], check=True)
        return json.loads(target.read_bytes())


def cpu_seconds(step: Callable[[DocumentBatch], object], texts: list[str]) -> float:
    """One pass over `texts`, after a warm-up on the last 20, as on datatrove's side."""
    rows = [{"text": text} for text in texts]
    batches = [DocumentBatch(rows[at : at + BATCH_ROWS]) for at in range(0, len(rows), BATCH_ROWS)]
    step(DocumentBatch(rows[-20:]))
    start = time.process_time()
    for batch in batches:
        step(batch)
    return time.process_time() - start


def report_speed(texts: list[str], peer: Any) -> bool:
    """Print the table of speeds. Returns whether every step met the target."""
    megabytes = sum(len(text.encode(errors="replace")) for text in texts) / 1e6
    print(f"\n{len(texts):,} texts, {megabytes:.2f} MB of UTF-8. MB per CPU second:\n")
    print("| Step | curator-exec | datatrove | Ratio |\n|---|--:|--:|--:|")
    steps = {name: stage.process for name, stage in FILTERS.items()}
    steps[MINHASH] = lambda batch: list(map(signatures, shingled(batch.column("text"), 5)))
    ratios = []
    for name, step in steps.items():
        ours, theirs = megabytes / cpu_seconds(step, texts), megabytes / peer[name]["seconds"]
        ratios.append(ours / theirs)
        print(f"| {name} | {ours:.1f} | {theirs:.2f} | {ours / theirs:.0f}x |")
    for stage in OURS_ONLY:
        try:
            stage.preflight()
        except CuratorError as error:
            print(f"| {type(stage).__name__} | not run: {error} | | |")
        else:
            print(f"| {type(stage).__name__} | {megabytes / cpu_seconds(stage.process, texts):.1f} | | |")
    return min(ratios) >= TARGET


def report_agreement(verdicts: Any, peer: Any) -> None:
    """Print how often both keep or both drop a text, then each kind of disagreement."""
    kinds: Counter[tuple[str, str, str, str]] = Counter()
    print("\n| Filter | We keep | datatrove keeps | Same verdict |\n|---|--:|--:|--:|")
    for name in FILTERS:
        ours, theirs = [reason for reason, _ in verdicts[name]], peer[name]["reasons"]
        same = 0
        for our_reason, their_reason, cause in zip(ours, theirs, peer[name]["causes"], strict=True):
            alike = (our_reason is None) == (their_reason is None)
            same += alike
            if cause:
                kept = "keeps other text" if alike else "keeps"
                kinds[name, cause, our_reason or "keeps", their_reason or kept] += 1
        print(f"| {name} | {ours.count(None):,} | {theirs.count(None):,} | {same / len(ours):.1%} |")
    print("\n| Filter | Cause | curator-exec | datatrove | Texts |\n|---|---|---|---|--:|")
    for kind, number in sorted(kinds.items()):
        print(f"| {' | '.join(kind)} | {number} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of .jsonl files with the field 'text'")
    parser.add_argument(
        "--env",
        type=Path,
        default=HERE.parents[1] / ".tools" / "datatrove",
        help="datatrove's virtual environment (default: .tools/datatrove in the repository)",
    )
    arguments = parser.parse_args()
    if not (texts := read_texts(arguments.folder)):
        parser.error(f"{arguments.folder} holds no .jsonl file with text in the field 'text'")
    verdicts = {name: our_verdicts(stage, texts) for name, stage in FILTERS.items()}
    peer = run_peer(peer_python(arguments.env.absolute()), texts, verdicts)
    fast_enough = report_speed(texts, peer)
    report_agreement(verdicts, peer)
    print(f"\nThe target of {TARGET}x on every step is {'met' if fast_enough else 'MISSED'}.")
    return 0 if fast_enough else 1


if __name__ == "__main__":
    sys.exit(main())
