import json
import random
import re

import ftfy
import pytest

from curator_exec_stages import DocumentBatch, EmailRedactor, PhoneRedactor, UnicodeRepair


def modified(stage, text):
    stage.preflight()
    [row] = stage.process(DocumentBatch([{"id": "007", "text": text}])).to_pylist()
    assert row["id"] == "007"
    return row["text"]


@pytest.mark.parametrize(
    ("broken", "repaired"),
    [
        ("Itâ€™s a cafÃ©.\nThis line is fine.", "It’s a café.\nThis line is fine."),
        ("cafe\u0301", "café"),
        ("\ufeffa\x00b\x1b[31mc", "abc"),
        ("one\r\ntwo\rthree\u2028four", "one\ntwo\nthree\nfour"),
        ("one\r\r\ntwo", "one\n\ntwo"),
        ("\x93quoted\x94", "“quoted”"),
        ("lone \ud800", "lone \ufffd"),
        ("ﬁne", "fine"),
        ("salt &amp; pepper &amp;amp; oil", "salt & pepper & oil"),
        ("&amp;amp;amp;amp;", "&amp;amp;"),
    ],
    ids=ascii,
)
def test_unicode_repair(broken, repaired):
    assert modified(UnicodeRepair(), broken) == repaired


@pytest.mark.parametrize(
    "text", ["“Naïve” — ½ m²…", "你好，世界！", "👩‍👩‍👧", "a &lt; b\n<p>", "", " x \n\n"]
)
def test_unicode_repair_leaves_sound_text_alone(text):
    assert modified(UnicodeRepair(), text) == text


def test_unicode_repair_options():
    stage = UnicodeRepair(uncurl_quotes=True, unescape_html=False, normalization="NFKC")
    assert modified(stage, "“m²” &amp;") == '"m2" &amp;'


@pytest.mark.slow
def test_unicode_repair_skips_only_lines_that_ftfy_would_not_change():
    rng = random.Random(5)
    pieces = [*"ab –—‘’“”•\n\n\té…", "\r\n", "\r", "Ã©", "â€™", "&amp;", "\x00", "Ã "]
    for _ in range(1500):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 8)))
        plain = text.replace("\r\n", "\n").replace("\r", "\n")
        expected = ftfy.fix_text(plain, uncurl_quotes=False, fix_character_width=False)
        assert modified(UnicodeRepair(), text) == expected


@pytest.mark.slow
def test_unicode_repair_cuts_a_long_line_between_words():
    for shift in range(22):
        text = "x" * shift + " voilÃ\xa0 the cafÃ© too" * 600
        assert modified(UnicodeRepair(), text) == "x" * shift + " voilà the café too" * 600


def test_unicode_repair_never_hands_ftfy_an_unbounded_run_of_marks(monkeypatch):
    seen, text = [], "\u0301\u0316" * 50_000
    monkeypatch.setattr(ftfy, "fix_text", lambda piece, config: seen.append(len(piece)) or piece)
    assert (modified(UnicodeRepair(), text), max(seen)) == (text, 10_000)


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Write to jo.o'neil+news@mail.example.co.uk.", "Write to <EMAIL>."),
        ("(a@example.org,B_2@EXAMPLE.COM)", "(<EMAIL>,<EMAIL>)"),
        ("'mailto:a@example.org?subject=hi'", "'mailto:<EMAIL>?subject=hi'"),
        ("jürgen@bücher.example", "<EMAIL>"),
        ("иван@пример.example", "<EMAIL>"),
        ("请联系li@example.org获取", "请联系<EMAIL>获取"),
        ("Follow @example.org, 3@4.50, root@localhost, pkg@1.2.3, logo@2x.png", None),
        ("Load chart@4.4.umd.js, vue@3.js, lib@latest.min.css or pkg@v1.2.3-beta.tar.gz.", None),
        ("Use icon@2x.avif, logo@1.5x.png, a@3x.pdf, pkg@1.2.zip or getty@tty1.service", None),
        ("a@163.com b@1.163.com c@2x.de d@example.org.png e@example.es f@js.org", " ".join(["<EMAIL>"] * 6)),
        ("a%40example.org b＠example.org c&#64;example&#46;org d@example.org", " ".join(["<EMAIL>"] * 4)),
        ("連絡はｄｅｓｋ＠ｅｘａｍｐｌｅ．ｏｒｇまで", "連絡は<EMAIL>まで"),
        ("/find?a%2Bb%40example%2Eorg&page=2", "/find?<EMAIL>&page=2"),
        ("Up 5%40 percent; see /%40someone.else and pkg%401.2.min.js", None),
    ],
)
def test_email_redaction(text, redacted):
    assert modified(EmailRedactor(), text) == (redacted or text)


@pytest.mark.parametrize(
    "number",
    [
        "202-555-0143",
        "(202) 555-0143",
        "(202)555-0143",
        "202.555.0143",
        "202 555 0143",
        "202–555–0143",
        "2025550143",
        "1-202-555-0143",
        "+1 (202) 555-0143 ext. 12",
        "555-123-4567",
        "555-0143",
        "+44 20 7946 0958",
        "+33 1 99 00 12 34",
    ],
)
@pytest.mark.parametrize("form", ["{}", "Call {} today.", "Tel:{}\n2021 was busy", "In 2020, {}, or {}."])
def test_phone_redaction(number, form):
    assert modified(PhoneRedactor(), form.replace("{}", number)) == form.replace("{}", "<PHONE>")


@pytest.mark.parametrize(
    "text",
    [
        "From 2013-2014, on 2021-08-15 12:30:45 or 08/15/2021.",
        "It cost $2,025,550,143 or $2025550143, up 3.14159265 or 202.5550143 percent.",
        "Washington, DC 20515-0001; pages 1234-1250; 1234567 people.",
        "ISBN 978-0-306-40615-7, host 192.168.100.200, id A2025550143.",
        "https://example.org/photos/2025550143/large",
        "Between 500-1000 people came.",
        "See pp. 845-1012 and pages 215-3310.",
        "Adults weigh 250-1250 g, or 215-1260 grams, at 380-2150 nm.",
        "It was in use 850-1050 AD. The Song (960-1279) came later.",
        "Totals: 412 530 2210 318 640 2750 211 908 3300",
    ],
)
def test_other_numbers_are_not_phone_numbers(text):
    assert modified(PhoneRedactor(), text) == text


@pytest.mark.parametrize(
    ("region", "number"), [("GB", "020 7946 0958"), ("DE", "030 23125042"), ("IN", "81234-56789")]
)
def test_national_numbers_follow_the_region(region, number):
    text = f"From 2013-2014 (1999/2000), ring {number}."
    assert modified(PhoneRedactor(region=region), text) == text.replace(number, "<PHONE>")


@pytest.mark.parametrize(
    ("region", "number"),
    [
        ("US", "(202) 555-0147"),
        ("US", "202-555-0147"),
        ("US", "202 555 0147"),
        ("US", "1-800-555-0147"),
        ("US", "202\u2009555\u20090147"),
        ("US", "+1\u202f202\u202f555\u202f0147"),
        ("US", "+44 20 7946 0958"),
        ("GB", "020 7946 0958"),
    ],
)
@pytest.mark.parametrize(
    "form", ["Call {} 24 hours a day", "Call {} 9-5", "Suite 1200 {}", "{} 7 days", "{} / {}"]
)
def test_a_number_beside_other_digits_is_replaced_whole(region, number, form):
    assert modified(PhoneRedactor(region=region), form.replace("{}", number)) == form.replace("{}", "<PHONE>")


@pytest.mark.parametrize(
    "text",
    [
        "Call 845-1012.",
        "Fax: 550-1200",
        "RSVP to 704-1080",
        "Phone us at 845-1012 W Main",
        "P: 555-1234",
        "Jo, 555-1234, is in",
        "555-2368 weekdays",
    ],
)
def test_a_local_number_that_might_be_a_range_is_replaced(text):
    assert modified(PhoneRedactor(), text) == re.sub(r"\d+-\d+", "<PHONE>", text)


def test_phone_numbers_are_found_at_any_distance_from_other_digits():
    for gap in range(60):
        filler = f" {'a' * gap} " if gap else ", "
        text = filler.join(["id 9992025550143999", "202-555-0143", "+44 20 7946 0958", "77"])
        assert modified(PhoneRedactor(), text) == filler.join(["id 9992025550143999", *["<PHONE>"] * 2, "77"])


def test_a_replacement_is_plain_text():
    assert modified(EmailRedactor(replacement=r"\1\g<0>"), "a@example.org!") == r"\1\g<0>!"
    assert modified(PhoneRedactor(replacement=""), "a 202-555-0143 b") == "a  b"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("redactor", "secrets"),
    [
        (EmailRedactor, ["josé@example.org", "ann@example.org"]),
        (PhoneRedactor, ["202-555-0143", "+44 20 7946 0958"]),
    ],
)
def test_json_in_a_text_stays_valid_and_loses_only_the_secrets(redactor, secrets, seed):
    rng, replacement = random.Random(seed), '"gone"\\'
    gaps = ["\n", "\t", '"', "\\", "\u2028", "😀", "<"]
    before, after, ascii_only = rng.choices(gaps, k=9), rng.choices(gaps, k=9), rng.random() < 0.5

    def document(values):
        strings = [
            f"{one}{values[n % 2]}{other}" for n, (one, other) in enumerate(zip(before, after, strict=True))
        ]
        return {"n": 1.5, values[0]: strings, "nested": json.dumps({"a": strings[0]})}

    text = json.dumps(document(secrets), ensure_ascii=ascii_only)
    redacted = modified(redactor(replacement=replacement), f"{secrets[1]} sent ```{text}```")
    prose, inside, _ = redacted.split("```")
    assert (prose, json.loads(inside)) == (f"{replacement} sent ", document([replacement] * 2))


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ('{"tel": 2025550143, "n": 1.10}', '{"tel": "<PHONE>", "n": 1.10}'),
        ("[2025550143]", '["<PHONE>"]'),
        ('"Call:\\n202-555-0143"', '"Call:\\n<PHONE>"'),
        ('{"cut": "202-555-0143', '{"cut": "<PHONE>'),
        ("[" * 5000 + '" 202-555-0143', "[" * 5000 + '" <PHONE>'),
    ],
    ids=range(5),
)
def test_phone_numbers_in_json(text, redacted):
    assert modified(PhoneRedactor(), text) == redacted
