"""Speed of the text filters and of MinHash signatures beside datatrove's, and how often the filters agree.

    python benchmarks/text/versus_datatrove.py FOLDER_OF_JSONL

datatrove runs in an environment of its own, which is built on the first run. Exits with 1 if a step that has
the target of 10 times datatrove's speed misses it.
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
from curator_exec_stages._dedup.minhash import signatures

HERE = Path(__file__).resolve().parent
PEER = ["datatrove==0.10.1", "spacy", "xxhash<4", "nltk", "regex", "tokenizers"]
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


def run_peer(python: Path, texts: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "texts.json"), Path(scratch, "results.json")
        source.write_text(json.dumps(texts))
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
    steps[MINHASH] = lambda batch: signatures(batch.column("text"))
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


def report_agreement(texts: list[str], peer: Any) -> None:
    """Print how often both keep or both drop a text, then each kind of disagreement."""
    batch = DocumentBatch({"text": text} for text in texts)
    kinds: Counter[tuple[str, str, str]] = Counter()
    print("\n| Filter | We keep | datatrove keeps | Same verdict | Leaving out white space |")
    print("|---|--:|--:|--:|--:|")
    for name, stage in FILTERS.items():
        judged, reasons = stage._judge(batch, batch.column("text"), None)
        verdicts, kept_if_trimmed = peer[name]["verdicts"], set(peer[name]["kept_if_trimmed"])
        same = white_space = 0
        for row, (ours, text, (theirs, their_text)) in enumerate(
            zip(reasons, judged.column("text"), verdicts, strict=True)
        ):
            if (ours is None) == (theirs is None):
                same += 1
                if ours is None and text != their_text:
                    kinds[name, "keeps", "keeps, with other text"] += 1
            elif row in kept_if_trimmed:
                white_space += 1
                kinds[name, "keeps", f"{theirs}, but keeps once lines are trimmed"] += 1
            else:
                kinds[name, ours or "keeps", theirs or "keeps"] += 1
        kept = f"{reasons.count(None):,} | {sum(reason is None for reason, _ in verdicts):,}"
        print(
            f"| {name} | {kept} | {same / len(texts):.1%} | {same / max(len(texts) - white_space, 1):.1%} |"
        )
    print("\n| Filter | curator-exec | datatrove | Texts |\n|---|---|---|--:|")
    for (name, ours, theirs), number in sorted(kinds.items(), key=lambda kind: (kind[0][0], -kind[1])):
        print(f"| {name} | {ours} | {theirs} | {number} |")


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
    peer = run_peer(peer_python(arguments.env.absolute()), texts)
    fast_enough = report_speed(texts, peer)
    report_agreement(texts, peer)
    print(f"\nThe target of {TARGET}x on every step is {'met' if fast_enough else 'MISSED'}.")
    return 0 if fast_enough else 1


if __name__ == "__main__":
    sys.exit(main())
