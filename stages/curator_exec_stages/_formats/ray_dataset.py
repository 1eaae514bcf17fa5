"""A `ray.data.Dataset` as blocks that workers fetch from Ray's object store, so that none passes the driver.

The dataset is executed before any worker starts. Were it read while they run, its own tasks could wait for ever
for the CPUs that the workers hold. Ray is imported by name: the stages do not depend on it.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import pickle
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs


class _Address(NamedTuple):
    """Where to find the actor that holds the blocks."""

    cluster: str
    namespace: str
    actor: str


@attrs.frozen
class Block:
    """The rows from number `start` on. A checkpoint knows them by that and by `digest`."""

    start: int
    digest: str
    _number: int = attrs.field(eq=False, repr=False)
    _address: _Address = attrs.field(eq=False, repr=False)

    def fetch(self) -> Any:
        """The rows, as an Arrow table or a pandas frame."""
        ray = importlib.import_module("ray")
        if not ray.is_initialized():  # A worker process of a backend without Ray.
            ray.init(address=self._address.cluster, log_to_driver=False, logging_level="warning")
        holder = ray.get_actor(self._address.actor, namespace=self._address.namespace)
        [reference] = ray.get(holder.reference.remote(self._number))
        return ray.get(reference)


class _Holder:
    """Hands out the blocks' references. One that was pickled into a task would never be freed."""

    def __init__(self, references: list[Any]) -> None:
        self._references = references

    def reference(self, number: int) -> list[Any]:
        return self._references[number : number + 1]


def _digest(block: Any) -> str:
    return hashlib.blake2b(pickle.dumps(block, protocol=5), digest_size=16).hexdigest()


class StoredDataset:
    """A dataset and, once it is executed, its blocks. Only the blocks are pickled."""

    def __init__(self, dataset: Any, blocks: Sequence[Block] = (), holder: Any = None) -> None:
        self.blocks = blocks
        self._dataset, self._holder = dataset, holder

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredDataset, (None, self.blocks)

    def sample(self) -> object:
        """What tells it from another dataset: the files that it reads, or else its first row."""
        with self._in_order():
            return sorted(self._dataset.input_files()) or self._dataset.take(1)

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        options = self._dataset.context.execution_options
        was_ordered, options.preserve_order = options.preserve_order, True
        try:
            yield
        finally:
            options.preserve_order = was_ordered

    def executed(self, *, digests: bool) -> StoredDataset:
        """The dataset with its blocks, in order. They stay until `release`, or until the result is collected."""
        ray = importlib.import_module("ray")
        with self._in_order():
            bundles = list(self._dataset.materialize().iter_internal_ref_bundles())
        references = [reference for bundle in bundles for reference in bundle.block_refs]
        sizes = [metadata.num_rows for bundle in bundles for metadata in bundle.metadata]
        found = ray.get(list(map(ray.remote(_digest).remote, references))) if digests else [""] * len(sizes)
        context = ray.get_runtime_context()
        address = _Address(context.gcs_address, context.namespace, f"curator-exec-table-{uuid.uuid4().hex}")
        holder = (
            ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)(_Holder)
            .options(name=address.actor)
            .remote(references)
        )
        blocks, start = [], 0
        for number, (size, digest) in enumerate(zip(sizes, found, strict=True)):
            if size:
                blocks.append(Block(start, digest, number, address))
            start += size
        return StoredDataset(self._dataset, blocks, holder)

    def release(self) -> None:
        """Let Ray free the blocks."""
        self._holder = None
