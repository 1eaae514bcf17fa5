"""Each published rule, on both sides of its threshold."""

import random
from collections import Counter

import pytest

from curator_exec_stages import (
    C4Filter,
    DocumentBatch,
    FineWebFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
    WordCountFilter,
)

PARAGRAPHS = [
    "The harbour board met on Tuesday to decide the future of the old ferry, which has run since 1962.",
    "Engineers reported that its hull is sound, although both engines will need replacing within a year.",
    "Several islanders spoke against a bridge, and one brought a petition with four hundred signatures.",
    "A vote was put off until spring so that surveyors have time to measure the channel at low tide.",
    "Until then, crossings continue every hour, and fares stay where they were set last autumn.",
]
ARTICLE = "\n".join(PARAGRAPHS)
PRESETS = [GopherQualityFilter(), GopherRepetitionFilter(), C4Filter(), FineWebFilter()]


def verdict(stage, text):
    """The reason for which `stage` drops `text`, or None."""
    batch = DocumentBatch([{"text": text}])
    [reason] = stage._judge(batch, [text], None)[1]
    assert len(stage.process(batch)) == (reason is None)
    return reason


def words(n, start=0):
    """`n` distinct words of five letters."""
    return ["w" + "".join(chr(97 + i // 26**k % 26) for k in range(4)) for i in range(start, start + n)]


def prose(n, *extra):
    return " ".join(["the", "and", *words(n - 2), *extra])


def lines(n, marked, form):
    return "\n".join((form if i < marked else "{}").format(prose(20)) for i in range(n))


@pytest.mark.parametrize("stage", PRESETS, ids=lambda stage: type(stage).__name__)
@pytest.mark.parametrize("gap", ["\n", "\n\n", "\r\n", "\r\n\r\n", "\r\r", " \n \n", "\n\xa0\n\t\n\xa0\n"])
def test_a_clean_article_is_kept_whatever_lies_between_its_paragraphs(stage, gap):
    assert verdict(stage, gap.join(PARAGRAPHS) + gap) is None


GOPHER_QUALITY = {
    "50 words": (prose(50), None),
    "49 words": (prose(49), "too_few_words"),
    "punctuation is no word": (prose(49, "-", "|"), "too_few_words"),
    "nothing": ("", "too_few_words"),
    "100,000 words": (prose(100_000), None),
    "100,001 words": (prose(100_001), "too_many_words"),
    "mean length 3": ("the and " * 25, None),
    "mean length under 3": ("the and " * 25 + "of,", "short_words"),
    "mean length 10": ("the and " + "abcdefghijk " * 14 + '"abcdefghij", ' * 40, None),
    "mean length over 10": ("the and " + "abcdefghijk " * 15 + "abcdefghij " * 40, "long_words"),
    "10% hashes": (prose(90, *["#tag"] * 10), None),
    "11% hashes": (prose(89, *["#tag"] * 11), "hashes"),
    "10% ellipses": (prose(89, *["well...", "well…"] * 5, "end"), None),
    "12% ellipses": (prose(87, *["well...", "well…"] * 6, "end"), "ellipses"),
    "90% bullets": (lines(10, 9, "• {}"), None),
    "all bullets": (lines(10, 10, "  - {}"), "bullet_lines"),
    "blank lines do not dilute bullets": (lines(10, 10, "* {}\n"), "bullet_lines"),
    "bold is no bullet": (lines(10, 10, "**{}**"), None),
    "30% end in an ellipsis": (lines(10, 3, "{}…"), None),
    "40% end in an ellipsis": (lines(10, 4, "{}... "), "ellipsis_lines"),
    "80% with a letter": (prose(79, "4x4", *["2020"] * 20), None),
    "79% with a letter": (prose(79, *["2020"] * 20, "|"), "few_alphabetic_words"),
    "commas are not words": (", ".join(prose(60).split()), None),
    "one stop word, twice": (" ".join(["the", "the", *words(60)]), "few_stop_words"),
}


@pytest.mark.parametrize("case", GOPHER_QUALITY)
def test_gopher_quality(case):
    text, reason = GOPHER_QUALITY[case]
    assert verdict(GopherQualityFilter(), text) == reason


def test_gopher_quality_rules_can_be_changed_or_turned_off():
    german = " ".join(["der", "und", *words(10)])
    assert verdict(GopherQualityFilter(min_words=None), german) == "few_stop_words"
    assert verdict(GopherQualityFilter(min_words=None, stop_words=["der", "und"]), german) is None
    assert verdict(GopherQualityFilter(min_words=0, min_stop_words=None), "") is None
    assert verdict(GopherQualityFilter(max_symbol_ratio=0), prose(60, "#1")) == "hashes"


def blocks(n, size=20):
    return [" ".join(words(size, i * size)) for i in range(n)]


def with_repeats(phrase, times, filler):
    return " ".join(f"{phrase} {block}" for block in blocks(times, filler))


GOPHER_REPETITION = {
    "blank": (" \n", "empty"),
    "nothing recurs": ("Two words", None),
    "30% duplicate paragraphs": ("\n\n".join([*blocks(6), *["ok"] * 4]), None),
    "40% duplicate paragraphs": ("\n\n".join([*blocks(5), *["ok"] * 5]), "duplicate_paragraphs"),
    "a long paragraph twice": ("\r\n \r\n".join(blocks(3) + blocks(1)), "duplicate_paragraph_chars"),
    "30% duplicate lines": ("\n".join([*blocks(6), *["ok"] * 4]), None),
    "40% duplicate lines": ("\n".join([*blocks(5), *["ok"] * 5]), "duplicate_lines"),
    "a long line twice": ("\n".join(blocks(3) + blocks(1)), "duplicate_line_chars"),
    "padding hides nothing": (("\t" * 99 + "\n").join(blocks(3) + blocks(1)), "duplicate_line_chars"),
    "2-gram at 11/60": (with_repeats("click there", 10, 8), None),
    "2-gram at 11/54": (with_repeats("click there", 10, 7), "top_2_gram"),
    "3-gram at 17/90": (with_repeats("click there today", 10, 12), "top_3_gram"),
    "4-gram at 23/138": (with_repeats("click there today again", 10, 19), "top_4_gram"),
    "a passage twice, 10% of the text": (" ".join(words(310) + words(40)), None),
    "a passage twice, 10.4% of the text": (" ".join(words(280) + words(40)), "duplicate_10_grams"),
    "a passage twice, 17% of the text": (" ".join(words(160) + words(40)), "duplicate_5_grams"),
}


@pytest.mark.parametrize("case", GOPHER_REPETITION)
def test_gopher_repetition(case):
    text, reason = GOPHER_REPETITION[case]
    assert verdict(GopherRepetitionFilter(), text) == reason


def test_ngram_sizes_may_be_text_as_in_a_pipeline_file():
    stage = GopherRepetitionFilter(max_top_ngram_chars={"2": 0.1})
    assert verdict(stage, with_repeats("click there", 10, 8)) == "top_2_gram"


def top_chars(tokens, n):
    grams = Counter(" ".join(tokens[i : i + n]) for i in range(len(tokens) - n + 1))
    times, length = max(((times, len(gram)) for gram, times in grams.items()), default=(0, 0))
    return times * length if times > 1 else 0


def duplicate_chars(tokens, n):
    seen, chars, i = set(), 0, 0
    while i + n <= len(tokens):
        gram = tuple(tokens[i : i + n])
        chars += len("".join(gram)) * (gram in seen)
        i += n if gram in seen else 1
        seen.add(gram)
    return chars


@pytest.mark.parametrize(
    ("option", "measure"),
    [("max_top_ngram_chars", top_chars), ("max_duplicate_ngram_chars", duplicate_chars)],
)
@pytest.mark.slow
def test_pruned_ngram_measures_equal_the_plain_definitions(option, measure):
    rng, checked = random.Random(7), 0
    off = {"max_top_ngram_chars": None, "max_duplicate_ngram_chars": None}
    for _ in range(400):
        tokens = rng.choices(["a", "bb", "ccc", "dddd"][: rng.randint(2, 4)], k=rng.randint(1, 80))
        text, n = " ".join(tokens), rng.randint(2, 10)
        chars = measure(tokens, n)
        if chars > len(text):
            continue
        assert verdict(GopherRepetitionFilter(**{**off, option: {n: chars / len(text)}}), text) is None
        if chars:
            checked += 1
            assert verdict(GopherRepetitionFilter(**{**off, option: {n: (chars - 0.5) / len(text)}}), text)
    assert checked > 100


@pytest.mark.parametrize(
    "line",
    [
        "Home | News | Contact",
        "Read the rest of this story...",
        "Thank you.",
        "Please enable JavaScript to watch.",
        "Our site uses cookies for statistics.",
        "See the Privacy Policy for more.",
        f"The key is {'x' * 1001} today.",
        "function f() { return lorem ipsum",
        "[12]",
    ],
    ids=lambda line: line[:20],
)
def test_c4_removes_the_line_and_keeps_the_page(line):
    page = "\n".join([*PARAGRAPHS[:2], line, *PARAGRAPHS[2:]])
    kept = C4Filter().process(DocumentBatch([{"id": 1, "text": page}]))
    assert kept.to_pylist() == [{"id": 1, "text": ARTICLE}]


def test_c4_strips_citations_before_it_looks_at_the_ending():
    page = ARTICLE.replace("1962.", "1962.[3] [citation needed]").replace("sound,", "sound,[edit]")
    assert C4Filter().process(DocumentBatch([{"text": page}])).column("text") == [ARTICLE]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (" ".join(PARAGRAPHS), None),
        ("".join(PARAGRAPHS), None),
        (" ".join(PARAGRAPHS[:4]), "too_few_sentences"),
        ("Dr. J. Smith of the U.S. Navy met Mr. Li and Sen. Roe at 3.30 today.", "too_few_sentences"),
        ("", "too_few_sentences"),
        (ARTICLE + "\nLorem Ipsum dolor sit amet.", "lorem_ipsum"),
        (ARTICLE + "\nThe set {1, 2} is small.", "curly_bracket"),
    ],
)
def test_c4_page_rules(text, reason):
    assert verdict(C4Filter(), text) == reason


def test_c4_bad_words_match_whole_words_in_any_case():
    assert verdict(C4Filter(bad_words=["HULL"]), ARTICLE) == "bad_words"
    assert verdict(C4Filter(bad_words=["low tide"]), ARTICLE) == "bad_words"
    assert verdict(C4Filter(bad_words=["arbour", "low tid", "old hull"]), ARTICLE) is None


def test_c4_as_fineweb_runs_it_keeps_lines_with_any_ending():
    batch = DocumentBatch([{"text": "Ferry vote put off\n" + ARTICLE}])
    assert C4Filter(line_endings=None).process(batch) == batch


def ended(n, stopped, size=20):
    return "\n".join(block + "." * (i < stopped) for i, block in enumerate(blocks(n, size)))


FINEWEB = {
    "blank": ("\n\n", "empty"),
    "12% punctuated": (ended(25, 3), None),
    "8% punctuated": (ended(25, 2), "few_punctuated_lines"),
    "67% of 30 characters": (ended(67, 67, 5) + "\n" + ended(33, 33), None),
    "68% of 30 characters": (ended(68, 68, 5) + "\n" + ended(32, 32), "short_lines"),
    "1% duplicated": (ended(99, 99) + "\n" + ended(1, 1), None),
    "2% duplicated": (ended(49, 49) + "\n" + ended(1, 1), "duplicate_line_chars"),
    "0.3 newlines a word": (ended(1, 1) + "\r\n" * 7, None),
    "0.35 newlines a word": (ended(1, 1) + "\n" * 8, "newlines"),
}


@pytest.mark.parametrize("case", FINEWEB)
def test_fineweb(case):
    text, reason = FINEWEB[case]
    assert verdict(FineWebFilter(), text) == reason


def test_word_count_stops_early_and_still_agrees_with_counting_every_word():
    rng = random.Random(3)
    for _ in range(600):
        text = "".join(rng.choices("ab \n\xa0", k=rng.randint(0, 14)))
        least, most = sorted(rng.choices(range(7), k=2))
        least, most = rng.choice([(least, most), (None, most), (least, None)])
        n = len(text.split())
        few, many = least is not None and n < least, most is not None and n > most
        expected = "too_few_words" if few else "too_many_words" if many else None
        assert verdict(WordCountFilter(min_words=least, max_words=most), text) == expected


@pytest.mark.parametrize(
    "line", ["He said, “We will.”", "She said ‘it is late’", "Er sagte: „Es ist spät.“", "Il dit « oui. »"]
)
def test_c4_keeps_a_line_that_ends_in_a_typographic_quote(line):
    batch = DocumentBatch([{"text": f"{ARTICLE}\n{line}\nRead the whole story »"}])
    assert C4Filter().process(batch).column("text") == [f"{ARTICLE}\n{line}"]
    assert C4Filter(line_endings=".?!").process(batch).column("text") == [ARTICLE]
