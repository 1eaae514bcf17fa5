"""The rounds that find duplicates among the fingerprints of images.

Whether an image is kept depends on the images near it, and on those near them. So the rounds first find the sets of
coarse hashes that such chains join, and then bring each set to one job, which decides on it. Few images need no search
of their own, as one job has them all.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from curator_exec_stages._base.exchange import removal
from curator_exec_stages._base.exchange.groups import Group, for_each_group, groups_of, key_runs
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.regrouping import ranges_of, regroup
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.runs import Keys, Table, mix, read_share, write_run
from curator_exec_stages._base.exchange.shares import Run, Share, bits_to_split, flat, total_size
from curator_exec_stages._base.exchange.sorting import read_sorted
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._images import search
from curator_exec_stages._images.fingerprints import Fingerprint
from curator_exec_stages._images.hashing import coarse, has_colours_of


def store_fingerprints(store: Store, images: Sequence[Fingerprint]) -> tuple[str, ...]:
    """The value of `Part.keys`. An image without a perceptual hash has its digest in the place of a coarse hash."""
    hashes = np.array([coarse(image.perceptual or image.digest) for image in images], np.uint64)
    table = Table.of(list(images), key=mix(hashes), row=np.arange(len(images)), hash=hashes)
    return tuple(run.name for run in write_run(store, table))


def find_copies(parts: Sequence[Part], max_distance: int) -> Program[list[list[str]]]:
    """The program of `ImageDuplicatesFinder`. Its one task is the files that hold the list's rows, in input order."""
    groups = groups_of(parts)
    runs = key_runs(groups)
    bits = bits_to_split(total_size(runs))
    shares = yield from regroup(runs, bits)
    plan = (
        search.Plan.for_total(sum(part.size for part in parts), max_distance)
        if bits and max_distance
        else None
    )
    spread = yield [job(_spread, share, plan) for share in shares.values()]

    by_id = yield from ranges_of(flat(ids for ids, _ in spread))
    by_block = yield from ranges_of(flat(blocks for _, blocks in spread))
    checks = [job(_refuse_repeated_ids, share) for share in by_id]
    pairs = flat((yield [*checks, *(job(_pair, share, plan) for share in by_block)]))

    sets = list(shares.values())
    if pairs:
        (all_pairs,) = (yield from regroup(pairs, 0)).values()
        labels = yield from regroup((yield [job(_label, all_pairs)])[0], bits)
        moved = yield [job(_move, share, labels.get(index)) for index, share in shares.items()]
        sets = yield from ranges_of(flat(moved))
    copies = flat((yield [job(_decide, share, max_distance, groups[0].bits) for share in sets]))
    found = yield from for_each_group(groups, copies, _collect)
    return [[name for names in found.values() for name in names]]


def _spread(store: Store, share: Share, plan: search.Plan | None) -> tuple[list[Run], list[Run]]:
    """Runs of the ids, and of the coarse hashes under each block that a pair may have in common."""
    ids, blocks = [], []
    for table in read_share(store, share):
        names = [(image.id, image.batch) for image in table.values]
        digests = b"".join(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest() for name, _ in names)
        ids += write_run(store, Table.of(names, key=np.frombuffer(digests, "<u8"), row=table.fields["row"]))
        if plan:
            hashes = np.unique(table.fields["hash"][[image.perceptual is not None for image in table.values]])
            masks = np.array(plan.first_blocks, np.uint64).repeat(len(hashes))
            hashes = np.tile(hashes, len(plan.first_blocks))
            blocks += write_run(
                store, Table.of(key=mix((hashes & masks) + mix(masks)), hash=hashes, block=masks)
            )
    return ids, blocks


def _refuse_repeated_ids(store: Store, share: Share) -> list[Run]:
    homes: dict[str, str] = {}
    for table in read_sorted(store, share):
        for name, batch in table.values:
            if name in homes:
                raise ValueError(
                    f"the id {name!r} is in both {homes[name]!r} and {batch!r}, so removing it would remove both "
                    "images: use ImageReader(..., prefix_ids=True) or WebDatasetReader(..., prefix_keys=True), here "
                    "and for removal"
                )
            homes[name] = batch
    return []


def _pair(store: Store, share: Share, plan: search.Plan) -> list[Run]:
    if not (tables := list(read_share(store, share))):
        return []
    records, found = Table.join(tables).fields, []
    for block in np.unique(records["block"]).tolist():
        hashes = np.unique(records["hash"][records["block"] == block])
        found.append(hashes[search.close_pairs(hashes, plan.max_distance, plan.masks(block))])
    pairs = np.unique(np.concatenate(found), axis=0)
    return write_run(store, Table.of(key=pairs[:, 0], other=pairs[:, 1]))


def _label(store: Store, share: Share) -> list[Run]:
    """For each hash that is in a pair, the lowest hash that pairs join it to."""
    pairs = Table.join(list(read_share(store, share))).fields
    hashes, ends = np.unique(np.concatenate([pairs["key"], pairs["other"]]), return_inverse=True)
    roots = search.lowest_joined(len(hashes), *np.split(ends, 2))
    return write_run(store, Table.of(key=mix(hashes), label=mix(hashes[roots])))


def _move(store: Store, share: Share, labels: Share | None) -> list[Run]:
    """The fingerprints again, under the keys of their sets."""
    tables = list(read_share(store, labels)) if labels else []
    known = Table.join(tables).sorted(["key"]).fields if tables else None
    runs = []
    for table in read_share(store, share):
        if known is not None:
            table.fields["key"] = _relabelled(table.keys, known)
        runs += write_run(store, table)
    return runs


def _relabelled(keys: Keys, known: Any) -> Keys:
    nearest = known[np.minimum(np.searchsorted(known["key"], keys), len(known) - 1)]
    return np.where(nearest["key"] == keys, nearest["label"], keys)


def _decide(store: Store, share: Share, max_distance: int, bits: int) -> list[Run]:
    """The list's rows. Only the best of each look is held, so one picture may have any number of copies."""
    best: dict[bytes, Fingerprint] = {}
    for table in read_share(store, share):
        for image in table.values:
            if (rival := best.setdefault(image.look, image)) is not image and image.rank < rival.rank:
                best[image.look] = image
    originals = dict(_originals(list(best.values()), max_distance))
    runs = []
    for table in read_share(store, share):
        rows, listed = [], []
        for row, image in zip(table.fields["row"].tolist(), table.values, strict=True):
            kept, apart = originals.get(image.look) or (best[image.look], 0)
            if kept.id != image.id:
                rows.append(row)
                listed.append((image.id, kept.id, apart, image.digest == kept.digest))
        numbers = np.array(rows, np.int64)
        runs += write_run(store, Table.of(listed, key=removal.addressed_to(numbers, bits), row=numbers))
    return runs


def _originals(
    images: list[Fingerprint], max_distance: int
) -> Iterator[tuple[bytes, tuple[Fingerprint, int]]]:
    """For each look that is not kept, the image kept in its place, and their distance."""
    hashed = sorted((image for image in images if image.perceptual), key=lambda image: image.rank)

    def same_colours(copy: int, kept: int) -> bool:
        return has_colours_of(hashed[copy].colours, hashed[kept].colours)

    hashes = [image.perceptual or b"" for image in hashed]
    for position, nearest, apart in search.near_duplicates(hashes, max_distance, same_colours):
        yield hashed[position].look, (hashed[nearest], apart)


def _collect(store: Store, group: Group[Part], share: Share) -> list[str]:
    return [store.save("list", table.values) for table in read_sorted(store, share)]
