"""Ready-made stages. A name's module is imported when the name is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from curator_exec_stages import _stored_names  # noqa: F401 (it registers them)

if TYPE_CHECKING:
    from curator_exec_stages._audio.diarizer import ClusteringDiarizer as ClusteringDiarizer
    from curator_exec_stages._audio.diarizer import Diarizer as Diarizer
    from curator_exec_stages._audio.reader import AudioReader as AudioReader
    from curator_exec_stages._audio.recording import Recording as Recording
    from curator_exec_stages._audio.recording import SpeakerTurn as SpeakerTurn
    from curator_exec_stages._audio.scoring import DiarizationScorer as DiarizationScorer
    from curator_exec_stages._audio.writer import RttmWriter as RttmWriter
    from curator_exec_stages._base.filtering import DocumentFilter as DocumentFilter
    from curator_exec_stages._base.reading import DocumentReader as DocumentReader
    from curator_exec_stages._base.writing import DocumentWriter as DocumentWriter
    from curator_exec_stages._dedup.decontaminate import Decontaminate as Decontaminate
    from curator_exec_stages._dedup.dedup import ExactDedup as ExactDedup
    from curator_exec_stages._dedup.dedup import FuzzyDedup as FuzzyDedup
    from curator_exec_stages._dedup.semantic import SemanticDedup as SemanticDedup
    from curator_exec_stages._dedup.trimming import LineDedup as LineDedup
    from curator_exec_stages._dedup.trimming import SubstringDedup as SubstringDedup
    from curator_exec_stages._documents.batch import DocumentBatch as DocumentBatch
    from curator_exec_stages._download.arxiv import ArxivSource as ArxivSource
    from curator_exec_stages._download.common_crawl import CommonCrawlSource as CommonCrawlSource
    from curator_exec_stages._download.listed import UrlListSource as UrlListSource
    from curator_exec_stages._download.request import DownloadedFile as DownloadedFile
    from curator_exec_stages._download.request import DownloadRequest as DownloadRequest
    from curator_exec_stages._download.source import DownloadSource as DownloadSource
    from curator_exec_stages._download.stage import DownloadStage as DownloadStage
    from curator_exec_stages._download.url_list import UrlListReader as UrlListReader
    from curator_exec_stages._download.wikipedia import WikipediaSource as WikipediaSource
    from curator_exec_stages._filters.c4 import C4Filter as C4Filter
    from curator_exec_stages._filters.fineweb import FineWebFilter as FineWebFilter
    from curator_exec_stages._filters.functions import FunctionFilter as FunctionFilter
    from curator_exec_stages._filters.functions import FunctionModifier as FunctionModifier
    from curator_exec_stages._filters.functions import FunctionScorer as FunctionScorer
    from curator_exec_stages._filters.gopher_quality import GopherQualityFilter as GopherQualityFilter
    from curator_exec_stages._filters.gopher_repetition import (
        GopherRepetitionFilter as GopherRepetitionFilter,
    )
    from curator_exec_stages._filters.language import LanguageFilter as LanguageFilter
    from curator_exec_stages._filters.redaction import EmailRedactor as EmailRedactor
    from curator_exec_stages._filters.redaction import PhoneRedactor as PhoneRedactor
    from curator_exec_stages._filters.unicode_repair import UnicodeRepair as UnicodeRepair
    from curator_exec_stages._filters.urls import UrlFilter as UrlFilter
    from curator_exec_stages._filters.word_count import WordCountFilter as WordCountFilter
    from curator_exec_stages._formats.delimited import CsvReader as CsvReader
    from curator_exec_stages._formats.files import FileReader as FileReader
    from curator_exec_stages._formats.files import PdfReader as PdfReader
    from curator_exec_stages._formats.files import TextReader as TextReader
    from curator_exec_stages._formats.huggingface_writer import HuggingFaceWriter as HuggingFaceWriter
    from curator_exec_stages._formats.jsonl import JsonlReader as JsonlReader
    from curator_exec_stages._formats.jsonl_writer import JsonlWriter as JsonlWriter
    from curator_exec_stages._formats.parquet_reader import ParquetReader as ParquetReader
    from curator_exec_stages._formats.parquet_writer import ParquetWriter as ParquetWriter
    from curator_exec_stages._formats.table import TableReader as TableReader
    from curator_exec_stages._formats.warc import WarcReader as WarcReader
    from curator_exec_stages._formats.webdataset_reader import WebDatasetReader as WebDatasetReader
    from curator_exec_stages._formats.webdataset_writer import WebDatasetWriter as WebDatasetWriter
    from curator_exec_stages._images.embedding import ImageEmbeddingStage as ImageEmbeddingStage
    from curator_exec_stages._images.finding import ImageDuplicatesFinder as ImageDuplicatesFinder
    from curator_exec_stages._images.reading import ImageReader as ImageReader
    from curator_exec_stages._images.removal import ImageDuplicatesRemovalStage as ImageDuplicatesRemovalStage
    from curator_exec_stages._images.samples import ImageBatch as ImageBatch
    from curator_exec_stages._images.samples import ImageSample as ImageSample
    from curator_exec_stages._inference.chat import ChatStage as ChatStage
    from curator_exec_stages._inference.classifier import TextClassifierStage as TextClassifierStage
    from curator_exec_stages._inference.embedding import TextEmbeddingStage as TextEmbeddingStage
    from curator_exec_stages._inference.map_rows import MapRows as MapRows
    from curator_exec_stages._sampling.group_by import GroupBy as GroupBy
    from curator_exec_stages._sampling.join import Join as Join
    from curator_exec_stages._sampling.limit import LimitPerKey as LimitPerKey
    from curator_exec_stages._sampling.mix import Mix as Mix
    from curator_exec_stages._sampling.reshard import Reshard as Reshard
    from curator_exec_stages._sampling.score_filter import ScoreFilter as ScoreFilter
    from curator_exec_stages._sampling.shuffle import Shuffle as Shuffle
    from curator_exec_stages._sampling.split import Split as Split
    from curator_exec_stages._tokens.pack import Pack as Pack
    from curator_exec_stages._tokens.tokenize import Tokenize as Tokenize
    from curator_exec_stages._tokens.writer import TokenWriter as TokenWriter

_MODULES = {
    "ArxivSource": "_download.arxiv",
    "AudioReader": "_audio.reader",
    "C4Filter": "_filters.c4",
    "ChatStage": "_inference.chat",
    "ClusteringDiarizer": "_audio.diarizer",
    "CommonCrawlSource": "_download.common_crawl",
    "CsvReader": "_formats.delimited",
    "Decontaminate": "_dedup.decontaminate",
    "DiarizationScorer": "_audio.scoring",
    "Diarizer": "_audio.diarizer",
    "DocumentBatch": "_documents.batch",
    "DocumentReader": "_base.reading",
    "DocumentWriter": "_base.writing",
    "DocumentFilter": "_base.filtering",
    "DownloadRequest": "_download.request",
    "DownloadSource": "_download.source",
    "DownloadStage": "_download.stage",
    "DownloadedFile": "_download.request",
    "EmailRedactor": "_filters.redaction",
    "ExactDedup": "_dedup.dedup",
    "FileReader": "_formats.files",
    "FineWebFilter": "_filters.fineweb",
    "FunctionFilter": "_filters.functions",
    "FunctionModifier": "_filters.functions",
    "FunctionScorer": "_filters.functions",
    "FuzzyDedup": "_dedup.dedup",
    "GopherQualityFilter": "_filters.gopher_quality",
    "GopherRepetitionFilter": "_filters.gopher_repetition",
    "GroupBy": "_sampling.group_by",
    "ImageBatch": "_images.samples",
    "ImageDuplicatesFinder": "_images.finding",
    "ImageDuplicatesRemovalStage": "_images.removal",
    "ImageEmbeddingStage": "_images.embedding",
    "ImageReader": "_images.reading",
    "ImageSample": "_images.samples",
    "Join": "_sampling.join",
    "JsonlReader": "_formats.jsonl",
    "JsonlWriter": "_formats.jsonl_writer",
    "LanguageFilter": "_filters.language",
    "LimitPerKey": "_sampling.limit",
    "LineDedup": "_dedup.trimming",
    "MapRows": "_inference.map_rows",
    "Mix": "_sampling.mix",
    "Pack": "_tokens.pack",
    "ParquetReader": "_formats.parquet_reader",
    "HuggingFaceWriter": "_formats.huggingface_writer",
    "ParquetWriter": "_formats.parquet_writer",
    "PdfReader": "_formats.files",
    "PhoneRedactor": "_filters.redaction",
    "Recording": "_audio.recording",
    "Reshard": "_sampling.reshard",
    "RttmWriter": "_audio.writer",
    "ScoreFilter": "_sampling.score_filter",
    "SemanticDedup": "_dedup.semantic",
    "Shuffle": "_sampling.shuffle",
    "SpeakerTurn": "_audio.recording",
    "Split": "_sampling.split",
    "SubstringDedup": "_dedup.trimming",
    "TextClassifierStage": "_inference.classifier",
    "TableReader": "_formats.table",
    "TextEmbeddingStage": "_inference.embedding",
    "TextReader": "_formats.files",
    "TokenWriter": "_tokens.writer",
    "Tokenize": "_tokens.tokenize",
    "UnicodeRepair": "_filters.unicode_repair",
    "UrlFilter": "_filters.urls",
    "UrlListReader": "_download.url_list",
    "UrlListSource": "_download.listed",
    "WarcReader": "_formats.warc",
    "WebDatasetReader": "_formats.webdataset_reader",
    "WebDatasetWriter": "_formats.webdataset_writer",
    "WikipediaSource": "_download.wikipedia",
    "WordCountFilter": "_filters.word_count",
}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
