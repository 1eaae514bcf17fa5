"""Replacing e-mail addresses and phone numbers."""

from __future__ import annotations

import abc
import dataclasses
import functools
import re
import sys
from collections.abc import Iterable, Iterator

from curator_exec import SpecError, count
from curator_exec.toolkit import checks
from curator_exec_stages._extras import require
from curator_exec_stages._filters import json_in_text
from curator_exec_stages._filters.modifying import TextModifier

Span = tuple[int, int]

# Chinese, Japanese, Thai and Korean run into an address without a space, so only alphabets count as its part.
_LETTER = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02af\u0300-\u052f\u1e00-\u1fffＡ-Ｚａ-ｚ"
# An @, also at full width and as links, HTML and JSON write it.
_AT_SIGNS = ("@", "＠", "﹫", "%40", "%2540", "&#64;", "&#064;", "&#x40;", "&commat;", "\\u0040")
_DOT = r"(?:[.．]|%2[Ee]|&#0?46;|&#x2[Ee];|&period;)"
_DOMAIN = rf"(?:[{_LETTER}0-9０-９][{_LETTER}0-9０-９-]{{0,62}}{_DOT}){{1,16}}(?:xn--[a-z0-9-]{{1,59}}|[{_LETTER}]{{2,63}})"
_LOCAL_PART = re.compile(rf"[{_LETTER}0-9０-９_](?:[{_LETTER}0-9０-９_.．%+'’=-]|&#0?46;)*\Z")
_LONGEST_LOCAL_PART = 128
# After the @ of a file's name comes a scale or a version, as in logo@1.5x.png and chart@4.4.umd.js. Otherwise
# it is known by an extension that is no top-level domain.
_FILE_NAME = re.compile(
    r"(?:\dx|v?\d+\.(?:\d+x?|x))[.-].*"
    r"|.*\.(?:[cm]?js|jsx|tsx?|s?css|json|wasm|png|jpe?g|gif|webp|avif|heic|svg|ico|bmp|tiff?|mp[34]|webm|woff2?"
    r"|t?gz|whl|jar|service|socket|timer)",
    re.IGNORECASE,
)
# But a file may be named after an address, as in jo@example.org.png, and a host may be numbered.
_HOST = re.compile(r"\.(?:com|net|org|edu|gov|info|(?!js|ts|es|gz|xz)[a-z]{2})\b", re.IGNORECASE)

# Six or more digits with little between them: the only places where the slow matcher needs to look.
_DIGITS = re.compile(r"\d(?:[^\w,]{0,4}\d){5,}")
_CONTEXT = 24  # Room for a country code before the digits, and for an extension after them.
_PLAIN_SPACES = dict.fromkeys([*range(0x2000, 0x200B), 0xA0, 0x202F, 0x205F, 0x3000], " ")
_LOCAL_NUMBER = re.compile(r"[2-9]\d\d-\d{4}")
_SPAN = re.compile(r"([1-9]\d*) ?[-–—‑] ?([1-9]\d*)")
_BEFORE_A_PHONE = re.compile(
    r"\b(?:call\w*|tel|\w*phone\w*|fax|dial|contact|reach|ring|text|cell|mobile|hotline)\b(?:\W+(?:us|me|him|her|them|at|on|is|number|no|lines?)\b)*\W*\Z",
    re.IGNORECASE,
)
_BEFORE_A_SPAN = re.compile(
    r"\b(?:[Pp]p|p|cols?|ca|c(?=\.)|AD|CE|(?i:pages?|verses|years|circa|between|about|around|roughly|approx\w*))\.? ?\Z"
)
# These may come before a phone number too, so the two numbers must also be close.
_BEFORE_A_SHORT_SPAN = re.compile(r"(?:\(|[\d)][:,] ?|\b(?i:from|in|of|during|ruled|reigned|period|era) )\Z")
_AFTER_A_SPAN = re.compile(
    r"\s?(?:[%°€]|(?:[kmµ]?[gm]|cm|m[lL]|lbs?|oz|ft|[kMG]?(?:Hz|W|B)|k?cal|rpm|ppm|nm|ms|K|AD|A\.D|BCE?|B\.C|CE"
    r"|(?:kilo|milli)?(?:gram|met(?:er|re)|lit(?:er|re))s|pounds|ton(?:ne)?s|feet|miles|acres|calories|years|words"
    r"|pages|people|units|dollars|euros)\b(?![-'’.]\w))"
)
_PREFIXED_NUMBER = re.compile(r"\(?[+0][^+]+")
_GROUP = re.compile(r"\S+")
_MOST_GROUPS = 7
_GROUPED_NUMBER = re.compile(r"\(?\d{3}\)?\W{1,3}\d{3}\W{1,3}\d{4}")
# Decimals, IP addresses and spans of years.
_NOT_A_NUMBER = re.compile(r"\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}|\(?(?:1[89]|20)\d\d\W{1,3}(?:1[89]|20)\d\d\)?")
_ZIP_CODE_OR_RANGE = re.compile(r"\d{5}-\d{4,5}")  # Outside North America, phone numbers look like this too.


@dataclasses.dataclass(kw_only=True, eq=False)
class _Redactor(TextModifier):
    replacement: str

    @abc.abstractmethod
    def _spans(self, text: str) -> Iterable[Span]:
        """Where the things to replace are, in order."""

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(
            self, replacement=checks.Rule(lambda v: isinstance(v, str), "text")
        )

    def _modify(self, text: str) -> str:
        return json_in_text.rewrite(text, self._redacted)

    def _redacted(self, text: str) -> str:
        pieces, position = [], 0
        for start, end in self._spans(text):
            pieces.append(text[position:start])
            position = end
        if not pieces:
            return text
        count("redactions", len(pieces))
        return self.replacement.join([*pieces, text[position:]])


@dataclasses.dataclass(kw_only=True, eq=False)
class EmailRedactor(_Redactor):
    """Replaces the e-mail addresses in each text with `replacement`, and counts them in the metric `redactions`.

    It also finds an `@` at full width or written as `%40` or `&#64;`, and it leaves file names such as `logo@2x.png`.
    It misses "name at example dot org". JSON inside a text stays valid. `text_field`, `on_non_text`, `optional_field`
    and `overwrite` are as for `DocumentFilter`.
    """

    replacement: str = "<EMAIL>"

    def _spans(self, text: str) -> Iterator[Span]:
        done = 0
        # A search for one character is far quicker than one for several.
        signs = [sign for sign in _AT_SIGNS if sign[0] in text and sign in text]
        for domain in sorted((m for sign in signs for m in _after(sign).finditer(text)), key=re.Match.start):
            if _FILE_NAME.fullmatch(domain[1]) and not _HOST.search(domain[1]):
                continue
            at = domain.start()
            if local := _LOCAL_PART.search(text, max(done, at - _LONGEST_LOCAL_PART), at):
                done = domain.end()
                yield local.start(), done


@functools.cache
def _after(sign: str) -> re.Pattern[str]:
    return re.compile(f"{re.escape(sign)}({_DOMAIN})")


@dataclasses.dataclass(kw_only=True, eq=False)
class PhoneRedactor(_Redactor):
    """Replaces the phone numbers in each text with `replacement`, and counts them in the metric `redactions`.

    It finds any number with a + and a country code, and the national numbers of `region`, by libphonenumber's rules. It
    leaves dates, sums of money, IP addresses and ranges such as "pp. 845-1012". It misses "1-800-FLOWERS", and takes
    "100 200 3000" for a phone number. It needs the `text` extra. `text_field`, `on_non_text`, `optional_field` and
    `overwrite` are as for `DocumentFilter`.
    """

    replacement: str = "<PHONE>"
    region: str = "US"

    def preflight(self) -> None:
        require(self, "text", "phonenumbers")
        import phonenumbers

        if self.region not in phonenumbers.SUPPORTED_REGIONS:
            raise SpecError(
                f'PhoneRedactor: region={self.region!r}: use an ISO 3166 code, such as "US" or "GB"'
            )

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(self, region=checks.TEXT)

    def _spans(self, text: str) -> Iterator[Span]:
        spans = []
        for start, end in _stretches_with_digits(text):
            stretch = text[start:end].translate(_PLAIN_SPACES)
            matched = list(self._matched(text, stretch, start))
            spans += matched
            covered = {at for first, last in matched for at in range(first, last)}
            for run in _DIGITS.finditer(stretch):
                if " " in run[0] and not covered.issuperset(range(start + run.start(), start + run.end())):
                    found = (
                        (start + first, start + last) for first, last in self._among_digits(stretch, run)
                    )
                    spans += [span for span in found if not _inside_a_word(text, *span)]
        return _merged(spans)

    def _matched(self, text: str, stretch: str, start: int) -> Iterator[Span]:
        """What libphonenumber finds in `stretch`, the part of `text` from `start` on, less other kinds of number."""
        import phonenumbers

        possible = phonenumbers.Leniency.POSSIBLE
        for match in phonenumbers.PhoneNumberMatcher(stretch, self.region, possible, max_tries=sys.maxsize):
            first, last, written = start + match.start, start + match.end, match.raw_string
            if _NOT_A_NUMBER.fullmatch(written) or _inside_a_word(text, first, last):
                continue
            if match.number.country_code == 1 and _ZIP_CODE_OR_RANGE.fullmatch(written):
                continue
            valid = phonenumbers.is_valid_number(match.number)
            # A number that no one can have is taken only if it is laid out as a phone number.
            laid_out = (
                written.startswith("+") or _GROUPED_NUMBER.search(written) or _LOCAL_NUMBER.fullmatch(written)
            )
            if (valid or laid_out) and not _is_range(text, first, last, valid=valid):
                yield first, last

    def _among_digits(self, stretch: str, run: re.Match[str]) -> Iterator[Span]:
        """The numbers that only a space sets off from other digits, of which libphonenumber finds a part at most."""
        start = len(stretch[max(run.start() - 2, 0) : run.start()].rstrip("+(")) + max(run.start() - 2, 0)
        groups, done = [group.span() for group in _GROUP.finditer(stretch, start, run.end())], 0
        for at, (first, _) in enumerate(groups):
            for _, last in reversed(groups[at : at + _MOST_GROUPS]) if first >= done else ():
                written = stretch[first:last].rstrip(".;:/|- ")
                if _may_be_whole(written, in_a_table=len(groups) > 5) and self._is_valid(written):
                    done = last
                    yield first, first + len(written)
                    break

    def _is_valid(self, written: str) -> bool:
        import phonenumbers

        try:
            return phonenumbers.is_valid_number(phonenumbers.parse(written, self.region))
        except phonenumbers.NumberParseException:
            return False


def _may_be_whole(written: str, *, in_a_table: bool) -> bool:
    """Whether some groups of a run of digits are laid out as one number. In a table, spaces alone prove nothing."""
    if len(written) < 9 or (in_a_table and written.replace(" ", "").isdigit()):
        return False
    if _GROUPED_NUMBER.fullmatch(written.removeprefix("1-")):
        return True
    return bool(_PREFIXED_NUMBER.fullmatch(written)) and not _NOT_A_NUMBER.search(written)


def _is_range(text: str, start: int, end: int, *, valid: bool) -> bool:
    """Whether what might be a phone number, as 845-1012 might, reads as a span of pages, years or amounts."""
    span, before = _SPAN.fullmatch(text, start, end), text[max(start - 2 * _CONTEXT, 0) : start]
    if not span or (low := int(span[1])) >= (high := int(span[2])) or _BEFORE_A_PHONE.search(before):
        return False
    if _BEFORE_A_SPAN.search(before) or _AFTER_A_SPAN.match(text, end):
        return True
    if valid:
        return False
    return low % 10 == high % 100 == 0 or (high <= 2 * low and bool(_BEFORE_A_SHORT_SPAN.search(before)))


def _merged(spans: list[Span]) -> Iterator[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return iter(merged)


def _stretches_with_digits(text: str) -> list[Span]:
    stretches: list[Span] = []
    for digits in _DIGITS.finditer(text):
        start = max(digits.start() - _CONTEXT, 0)
        if stretches and start <= stretches[-1][1]:
            start = stretches.pop()[0]
        stretches.append((start, digits.end() + _CONTEXT))
    return stretches


def _inside_a_word(text: str, start: int, end: int) -> bool:
    """Whether the span is part of a longer number, a sum of money, an identifier or a URL."""
    before, after = text[start - 1 : start], text[end : end + 1]
    if text[start:end].isdigit():
        return any(c.isascii() and (c.isalnum() or c in "/=_$") for c in before + after)
    return before in ("$", "€", "£") or after.isdigit() or (before.isdigit() and text[start].isdigit())
