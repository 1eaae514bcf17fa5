"""Filters, scorers and modifiers of text."""

from curator_exec_stages._filters.c4 import C4Filter
from curator_exec_stages._filters.fineweb import FineWebFilter
from curator_exec_stages._filters.functions import FunctionFilter, FunctionModifier, FunctionScorer
from curator_exec_stages._filters.gopher_quality import GopherQualityFilter
from curator_exec_stages._filters.gopher_repetition import GopherRepetitionFilter
from curator_exec_stages._filters.language import LanguageFilter
from curator_exec_stages._filters.redaction import EmailRedactor, PhoneRedactor
from curator_exec_stages._filters.unicode_repair import UnicodeRepair
from curator_exec_stages._filters.word_count import WordCountFilter

__all__ = [
    "C4Filter",
    "EmailRedactor",
    "FineWebFilter",
    "FunctionFilter",
    "FunctionModifier",
    "FunctionScorer",
    "GopherQualityFilter",
    "GopherRepetitionFilter",
    "LanguageFilter",
    "PhoneRedactor",
    "UnicodeRepair",
    "WordCountFilter",
]
