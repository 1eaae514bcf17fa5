"""Readers and writers of documents."""

from curator_exec_stages._formats.jsonl import JsonlReader, JsonlWriter

__all__ = ["JsonlReader", "JsonlWriter"]
