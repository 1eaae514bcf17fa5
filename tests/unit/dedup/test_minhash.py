import itertools
import random
import re
import unicodedata

import numpy as np
import pytest

from curator_exec_stages._base.words import split_words
from curator_exec_stages._dedup import bands, minhash, ngrams, symbols


def shingles(*texts, ngram=5):
    return [
        found
        for group in minhash.shingled(texts, ngram)
        for found in np.split(group.hashes, group.starts[1:])
    ]


def signatures(texts):
    return np.hstack([minhash.signatures(group) for group in minhash.shingled(texts, 5)]).T


def similarity(first, second, ngram=5):
    return minhash.jaccard(*shingles(first, second, ngram=ngram))


@pytest.mark.parametrize("ngram", [1, 2, 5])
def test_similarity_equals_that_of_plain_sets_of_words(ngram):
    rng = random.Random(ngram)
    words = ["a", "A", "ab", "ba", "é", "Straße", "ΟΔΟΣ", "x_1", "42", "мир", "한국"]
    gaps = [" ", "\n", ", ", "’", " – ", "\0", "•", "\ud800"]

    def grams(text):
        found = re.findall(r"\w+", text.lower())
        return {tuple(found[i : i + ngram]) for i in range(max(len(found) - ngram + 1, 1))}

    for _ in range(200):
        base = rng.choices(words, k=rng.randint(1, 30))
        other = base[: rng.randint(1, len(base))] + rng.choices(words, k=rng.randint(0, 3))
        first, second = ("".join(word + rng.choice(gaps) for word in some) for some in (base, other))
        expected = len(grams(first) & grams(second)) / len(grams(first) | grams(second))
        assert similarity(first, second, ngram) == expected


@pytest.mark.parametrize(
    "texts",
    [
        [f"What is 7 {sign} 3?" for sign in "+-*/×÷^<>= "],
        [f"x{sign}y" for sign in "+-*/ "],
        ["price * amount", "price / amount", "price + amount", "price - amount"],
        ["(2 + 3) * 4", "2 + 3 * 4", "5 - (2 + 1)", "5 - 2 + 1", "5 * -2", "5 * 2"],
        ["It is -5 outside", "It is 5 outside"],
        ["a rise of 5%", "a rise of $5", "a rise of €5", "a rise of 5"],
        ["I feel 😀", "I feel 😢"],
    ],
)
def test_symbols_that_change_the_meaning_keep_texts_apart(texts):
    assert all(similarity(*pair) < 0.8 for pair in itertools.combinations(texts, 2))


@pytest.mark.parametrize(
    "texts",
    [
        ["What is 7+3?", "what is 7 + 3", "What is 7 +3 ?"],
        ["7-3", "7 - 3", "7 \u2212 3"],
        [
            "a well-known (and old) tale",
            "- A well known, and old, tale.",
            "**A well known** - and/old | tale",
        ],
    ],
)
def test_spacing_and_punctuation_still_make_no_difference(texts):
    assert all(similarity(*pair) == 1 for pair in itertools.combinations(texts, 2))


def test_unspaced_scripts_have_the_words_that_the_filters_count():
    for text in ("中文のカタカナです", "ภาษาไทยง่ายมาก", "हमारे गाँव"):
        assert ngrams.words_of(text) == split_words(text) != [text]
    assert ngrams.words_of("Cafe\u0301, it's A_1!") == ["café", "it", "s", "a_1"]


def test_equal_words_and_no_others_have_equal_hashes():
    rng = random.Random(0)
    pieces = [*"aZé_1 .,\n-’😀\u0301\u0316\ufe0f\u20e3中文のカタカナーภาษาไทยकाम្ខ", "İ", "ΟΣ", "한", "ༀ་ཀ"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(25))) for _ in range(400)]
    (found,) = ngrams.hashed_words(texts)
    expected = [ngrams.words_of(text) for text in texts]
    assert np.diff(found.ends, prepend=0).tolist() == list(map(len, expected))
    pairs = set(zip(found.hashes.tolist(), (word for words in expected for word in words), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({word for _, word in pairs})


def test_the_quick_ways_to_words_and_symbols_give_what_the_plain_ones_do():
    rng = random.Random(0)
    pieces = [*"aZéÉİ7  \n-*/%()+$€×\u2212’😀\u0301\u2000Ωя", "long_word_of_several_chunks", "abcdefgh"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(3000)]
    expected = []
    for text in (unicodedata.normalize("NFC", text).lower() for text in texts):
        codes = symbols.find_symbols(text, range(len(text)))
        spelled = "".join(f" _{code}_ " if code else char for char, code in zip(text, codes, strict=True))
        expected.append(re.findall(r"[\w\u0301\u0307]+", spelled))
    (found,) = ngrams.hashed_words(texts, symbols=True)
    assert np.diff(found.ends, prepend=0).tolist() == list(map(len, expected))
    pairs = set(zip(found.hashes.tolist(), itertools.chain(*expected), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({word for _, word in pairs})


def test_a_run_of_combining_marks_is_broken_before_it_is_sorted(monkeypatch):
    """Python's normalization is quadratic in the length of such a run."""
    normalize, longest = unicodedata.normalize, []

    def watched(form, text):
        longest.append(max(map(len, re.findall("[\u0301\u0316]+", text))))
        return normalize(form, text)

    with monkeypatch.context() as patch:
        patch.setattr(unicodedata, "normalize", watched)
        shingles("a" + "\u0301\u0316" * 3000)
    assert longest == [30]


def test_a_signature_does_not_depend_on_neighbouring_texts():
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(9999)}" for _ in range(n)) for n in (0, 3, 60_000, 7, 400_000, 1, 50)]
    together = signatures(texts)
    assert together.shape == (7, 128)
    assert np.array_equal(together, np.concatenate([signatures([text]) for text in texts]))


def test_agreement_of_signatures_is_binomial_around_the_similarity():
    texts = [" ".join(f"p{p}w{i}" for i in range(at, at + 94)) for p in range(400) for at in (0, 10)]
    assert similarity(*texts[:2]) == 0.8
    rows = signatures(texts)
    agreement = (rows[0::2] == rows[1::2]).mean(axis=1)
    assert agreement.mean() == pytest.approx(0.8, abs=0.006)
    assert agreement.std() == pytest.approx((0.8 * 0.2 / 128) ** 0.5, rel=0.15)


def test_scripts_without_spaces_are_compared_by_character():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 104)))
    assert similarity(text, text[:50] + "猫" + text[51:]) == 95 / 105


def test_composed_and_decomposed_letters_make_the_same_word():
    assert similarity("Café 한국", unicodedata.normalize("NFD", "café 한국")) == 1
    assert similarity("café", "cafe") == 0


def test_vowel_signs_are_part_of_a_word():
    assert similarity("काम", "कीम") == 0


def test_texts_without_words_match_only_their_copies():
    assert (similarity("😀!", "😀!"), similarity("😀!", "😢!"), similarity("...", " ")) == (1, 0, 0)


@pytest.mark.parametrize(("threshold", "width"), [(0.01, 1), (0.5, 3), (0.8, 6), (0.9, 9), (1, 128)])
def test_bands_follow_the_threshold(threshold, width):
    assert bands.band_width(threshold) == width
