"""What runs in Ray Data's workers: bundles as Arrow blocks, the feed, and the function that is mapped for a step."""

from __future__ import annotations

import pickle
import struct
import weakref
from collections.abc import Iterator

import attrs
import pyarrow as pa
import ray

from curator_exec.backend import Bundle
from curator_exec_backends._ray.host import Hosted
from curator_exec_backends._ray.step_worker import StepWorker, WorkerSpec


def to_block(bundle: Bundle) -> pa.Table:
    """One row: the pickle, then each large buffer in a column of its own. Arrow infers and copies nothing."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(bundle, 5, buffer_callback=buffers.append)
    cells = [pa.py_buffer(cell) for cell in (data, *buffers)]
    columns = [
        pa.Array.from_buffers(
            pa.large_binary(), 1, [None, pa.py_buffer(struct.pack("2q", 0, cell.size)), cell]
        )
        for cell in cells
    ]
    return pa.table(columns, names=[str(n) for n in range(len(columns))])


def from_block(block: pa.Table, *, copy: bool = False) -> Bundle:
    """The bundle. Without `copy` its large buffers are views, which keep the block in the object store's memory."""
    data, *buffers = map(_cell, block.columns)
    bundle: Bundle = pickle.loads(data, buffers=map(bytes, buffers) if copy else buffers)
    return bundle


def _cell(column: pa.ChunkedArray) -> memoryview:
    """The column's one value. Indexing would copy it."""
    (array,) = (chunk for chunk in column.chunks if len(chunk))
    _, offsets, values = array.buffers()
    start, end = struct.unpack_from("2q", offsets, 8 * array.offset)
    return memoryview(values).cast("B")[start:end]


def feed(seed: pa.Table, inputs: Hosted) -> Iterator[pa.Table]:
    """The dataset's input: what the driver puts into `Inputs`."""
    inputs.call("open", seed["item"][0].as_py())
    while references := inputs.call("take"):
        yield to_block(ray.get(references[0]))


def map_once(block: pa.Table, spec: WorkerSpec) -> Iterator[pa.Table]:
    """The whole life of a process that Ray ends after one message. Several tasks go back, to be sent singly."""
    bundle = from_block(block)
    if len(bundle.ids) > 1:
        pieces = [attrs.evolve(bundle, returning=True)]
    else:
        worker = StepWorker(spec)
        pieces = list(worker.stream(bundle))
        worker.stop()
    for piece in pieces:
        yield to_block(piece)


class MapStep:
    """One worker of one step."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._worker = StepWorker(spec)
        # Ray Data shrinks a pool by letting go of actors. They drop this object before they exit.
        weakref.finalize(self, self._worker.stop).atexit = False

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for bundle in self._worker.stream(from_block(block)):
            yield to_block(bundle)
