"""Reading, writing and deduplicating images."""

from curator_exec_stages._images.finding import ImageDuplicatesFinder
from curator_exec_stages._images.reading import ImageReader
from curator_exec_stages._images.removal import ImageDuplicatesRemovalStage
from curator_exec_stages._images.samples import ImageBatch, ImageSample
from curator_exec_stages._images.writing import WebDatasetWriter

__all__ = [
    "ImageBatch",
    "ImageDuplicatesFinder",
    "ImageDuplicatesRemovalStage",
    "ImageReader",
    "ImageSample",
    "WebDatasetWriter",
]
