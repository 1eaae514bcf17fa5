"""A seeded corpus of any size, remixed from the sentences of real documents, with copies planted in it."""

import json
import random
import re
import sys

FILES = 8
EXACT_COPIES, NEAR_COPIES = 0.05, 0.10
REMEMBERED = 50_000  # A copy is of one of so many earlier texts.


def read_sources(folder):
    """All distinct sentences of the JSONL files under `folder`, and how many sentences each document has."""
    sentences, sizes = {}, []
    for path in sorted(folder.rglob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            parts = re.split(r"(?<=[.?!])\s+|\n+", json.loads(line).get("text") or "")
            if parts := [part for part in parts if 20 <= len(part) <= 500]:
                sentences |= dict.fromkeys(parts)
                sizes.append(len(parts))
    if not sizes:
        sys.exit(f"{folder} has no JSONL file with sentences in a field named text")
    return list(sentences), sizes


def reworded(text, share, rng):
    """`text` with a share of its words, and at least one, joined to the end of another, so that they are new."""
    words = text.split(" ")
    for at in rng.sample(range(len(words)), max(round(share * len(words)), 1)):
        words[at] += f"{rng.choice(words)[-3:]}{rng.choice('aeiouy')}"
    return " ".join(words)


def rows(folder, short):
    rng, earlier = random.Random(0), []
    sentences, sizes = read_sources(folder)
    for number in range(sys.maxsize):
        draw = rng.random() if earlier else 1
        if draw < EXACT_COPIES:
            text = rng.choice(earlier)
        elif draw < EXACT_COPIES + NEAR_COPIES:
            text = reworded(rng.choice(earlier), 0.005, rng)
        else:
            chosen = rng.choices(sentences, k=rng.randint(1, 2) if short else rng.choice(sizes))
            text = "".join(part + rng.choice((" ", " ", "\n\n")) for part in chosen).strip()
            text = reworded(text, 0.1 if short else 0.01, rng)
            earlier[number % REMEMBERED : number % REMEMBERED + 1] = [text]
        host = f"host{int(rng.expovariate(0.01))}.example"
        details = {"host": host, "score": round(rng.random(), 4), "tags": text.split(" ", 2)[: number % 3]}
        day = f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
        yield {"id": number, "url": f"https://{host}/{number}", "date": day, "meta": details, "text": text}


def write_corpus(source, folder, megabytes, short):
    folder.mkdir(parents=True)
    stream = rows(source, short)
    for number in range(FILES):
        with open(folder / f"{number}.jsonl", "wb") as file:
            left = megabytes * 10**6 / FILES
            while left > 0:
                left -= file.write(json.dumps(next(stream), ensure_ascii=False).encode() + b"\n")
