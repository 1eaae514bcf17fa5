"""Removing exact and near copies of documents."""

from curator_exec_stages._dedup.dedup import ExactDedup, FuzzyDedup

__all__ = ["ExactDedup", "FuzzyDedup"]
