"""Check FuzzyDedup(0.8) against brute-force Jaccard similarity on a folder of JSONL files.

Exits with 1 if under 98% of the pairs at 0.85 or more are found, if a removed document has no neighbour at
0.7 or more, or if signatures are made at under 2.3 MB per CPU second. Real files hold few near pairs, so a
second round adds edited copies of their documents.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter, defaultdict

from curator_exec import Pipeline
from curator_exec_stages import DocumentBatch, FuzzyDedup, JsonlReader
from curator_exec_stages._dedup.minhash import shingled, signatures
from curator_exec_stages._dedup.symbols import find_symbols

LEAST_SPEED = 2.3


def words_of(text):
    """Runs of letters and digits, and the symbols that count as words."""
    symbols = find_symbols(text, range(len(text)))
    spelled = "".join(f" _{code}_ " if code else char for char, code in zip(text, symbols, strict=True))
    return re.findall(r"\w+", spelled.lower())


def similar_pairs(texts):
    """The Jaccard similarity of every (earlier, later) pair at 0.7 or more, with no hashing or sampling."""
    holders, sizes, pairs = defaultdict(list), [], {}
    for later, text in enumerate(texts):
        words = words_of(text)
        grams = {" ".join(words[i : i + 5]) for i in range(max(len(words) - 4, 1))}
        shared = Counter()
        for gram in grams:
            shared.update(holders[gram])
            holders[gram].append(later)
        sizes.append(len(grams))
        for earlier, common in shared.items():
            if (similarity := common / (sizes[earlier] + len(grams) - common)) >= 0.7:
                pairs[earlier, later] = similarity
    return pairs


def with_edited_copies(texts):
    """`texts`, shuffled with one copy of each in which up to 5% of the words are replaced."""
    rng, copies = random.Random(0), []
    for text in texts:
        words = text.split()
        for at in rng.sample(range(len(words)), int(len(words) * rng.uniform(0, 0.05))):
            words[at] = f"x{rng.getrandbits(32)}"
        copies.append(" ".join(words))
    return rng.sample(texts + copies, 2 * len(texts))


def removed_by_dedup(texts, backend):
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    batches = [DocumentBatch(rows[at : at + 500]) for at in range(0, len(rows), 500)]
    result = Pipeline("dedup-quality", [FuzzyDedup(threshold=0.8)]).run(batches, backend=backend)
    return set(range(len(texts))).difference(*(batch.column("id") for batch in result.outputs))


def report_templates(backend, pages=1000):
    """The hardest input known: each page has one copy at 0.85, and all the others are nearly as close."""
    for shared in (300, 330, 350):
        template = [f"t{i}" for i in range(shared + 4)]
        texts = [
            " ".join([*template, *(f"p{page}w{i}" for i in range(368 - shared))])
            + "".join(f" p{page}{version}{i}" for i in range(32))
            for version in "ab"
            for page in range(pages)
        ]
        found = sum(row >= pages for row in removed_by_dedup(texts, backend))
        print(f"pages of one template, {shared / (800 - shared):.2f} alike: {found} of {pages} copies found")


def check(title, texts, backend):
    removed = removed_by_dedup(texts, backend)
    pairs = similar_pairs(texts)
    close = [(earlier, later) for (earlier, later), similarity in pairs.items() if similarity >= 0.85]
    edited = [(earlier, later) for earlier, later in close if texts[earlier] != texts[later]]
    found, found_edited = (sum(later in removed for _, later in some) for some in (close, edited))
    due = {later for (_, later), similarity in pairs.items() if similarity >= 0.8}
    far = removed - {row for pair in pairs for row in pair}
    print(f"{title}: {len(texts)} documents, {len(removed)} removed")
    print(f"  pairs at 0.85 or more whose later document was removed: {found} of {len(close)}")
    print(f"    leaving out pairs of equal texts: {found_edited} of {len(edited)}")
    print(f"  documents with an earlier one at 0.8 or more, removed: {len(due & removed)} of {len(due)}")
    print(f"  removed with no earlier one at 0.8 or more: {len(removed - due)}")
    print(f"  removed with no neighbour at 0.7 or more: {len(far)}")
    return found >= 0.98 * len(close) and found_edited >= 0.98 * len(edited) and not far


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JSONL files with a text field; brute force suits up to about 100 MB")
    parser.add_argument("--backend", default="local")
    args = parser.parse_args()
    batches = Pipeline("read", [JsonlReader(args.folder)]).run(backend="local").outputs
    texts = [text for batch in batches for text in batch.column("text") if text]
    start = time.process_time()
    list(map(signatures, shingled(texts, 5)))
    seconds = time.process_time() - start
    megabytes = sum(len(text.encode(errors="replace")) for text in texts) / 1e6
    speed = megabytes / seconds
    print(f"signatures: {speed:.1f} MB per CPU second")
    rounds = {"as given": texts, "with edited copies": with_edited_copies(texts)}
    passed = [check(title, some, args.backend) for title, some in rounds.items()]
    report_templates(args.backend)
    sys.exit(0 if all(passed) and speed >= LEAST_SPEED else 1)


if __name__ == "__main__":
    main()
