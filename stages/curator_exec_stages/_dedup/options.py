"""What all the steps of one dedup stage are told."""

from __future__ import annotations

import attrs

from curator_exec_stages._dedup.reference import Reference


@attrs.frozen(kw_only=True)
class Options:
    """The checked arguments of `ExactDedup` or `FuzzyDedup`. `ngram` is None for the first."""

    label: str
    threshold: float
    ngram: int | None
    text_field: str
    id_field: str
    reference: Reference | None
    removed_path: str | None
    work_dir: str | None
