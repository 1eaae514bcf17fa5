"""Lets a checkpoint notice a local file that was replaced by one of the same size and modification time.

Archives, `cp -p` and links into a store all give such files. Inode numbers and change times would tell them
apart, but they also change with a remount or a `chown`, which must not cost a resumed run its work. So a stamp
is made from the content: all of it for a small input, and evenly spaced samples for a large one.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence

import attrs

from curator_exec import RunInfo, storage
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.storage import digest

_BYTES_IN_ALL = 64 << 20
_LEAST_BYTES_PER_FILE = 4 << 10
_SAMPLE_BYTES = 256 << 10
_FORMAT = 1


def stamped(files: Sequence[InputFile], run: RunInfo) -> tuple[InputFile, ...]:
    """`files`, with a new version for each whose stamp is not the one that the checkpoint first saw."""
    from concurrent.futures import ThreadPoolExecutor

    work = storage.locate(run.work_dir, private=True)
    local = [file for file in files if work.at(file.path).local]
    if not local:
        return tuple(files)
    record = work / f"inputs/{digest(run.stage)}.v{_FORMAT}.json"
    first: dict[str, tuple[int, str]] = json.loads(record.read()) if record.info() else {}
    share, known = max(_BYTES_IN_ALL // len(local), _LEAST_BYTES_PER_FILE), len(first)
    budgets = [first[file.path][0] if file.path in first else share for file in local]
    changed = {}
    with ThreadPoolExecutor(8) as pool:
        for file, budget, stamp in zip(local, budgets, pool.map(_stamp, local, budgets), strict=True):
            if stamp != first.setdefault(file.path, (budget, stamp))[1]:
                changed[file.path] = attrs.evolve(file, version=stamp)
    if len(first) > known:
        record.write(json.dumps(first).encode(), sync=True)
    return tuple(changed.get(file.path, file) for file in files)


def _stamp(file: InputFile, budget: int) -> str:
    length = min(_SAMPLE_BYTES, budget // 2)
    if file.size <= budget:
        offsets = list(range(0, file.size, length))
    else:
        gaps = budget // length - 1
        offsets = [(file.size - length) * n // gaps for n in range(gaps + 1)]
    try:
        checksum = zlib.crc32(os.fsencode(os.readlink(file.path))) if os.path.islink(file.path) else 0
        with open(file.path, "rb", buffering=0) as opened:
            for offset in offsets:
                checksum = zlib.crc32(os.pread(opened.fileno(), length, offset), checksum)
    except OSError:  # The task that reads the file reports this, and `on_error` decides.
        checksum = 0
    return f"{file.version}+{checksum:08x}"
