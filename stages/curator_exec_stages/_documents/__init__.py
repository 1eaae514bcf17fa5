"""Batches of documents: what text stages pass to each other."""

from curator_exec_stages._documents.batch import DocumentBatch

__all__ = ["DocumentBatch"]
