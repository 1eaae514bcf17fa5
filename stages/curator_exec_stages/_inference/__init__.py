"""Stages that run a model."""

from curator_exec_stages._inference.embedding import TextEmbeddingStage

__all__ = ["TextEmbeddingStage"]
