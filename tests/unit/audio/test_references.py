import random
import re

import pytest

from curator_exec_stages._audio.references import format_rttm, read_chat, read_rttm, read_uem

RTTM = "SPEAKER a 1 0.5 1.25 <NA> <NA> Zoë <NA> <NA>\nSPEAKER b 1 2 1e0 <NA> <NA> 007 <NA>\n"
UEM = "a 1 0 10.5\na NA 12 13\n"
CHAT = """@UTF8
@Begin
@Participants:\tA Subject, B Subject
@Comment:\ta header may run on,
\tand hold a mark \x150_9000\x15
*A:\thello there . \x15500_1750\x15
%wor:\thello \x15500_900\x15
\tthere \x15900_1750\x15 .
*B:\ta long answer \x151600_2000\x15 that runs
\tover the line . \x152500_4000-\x15
*A:\tmhm .
*B1:\tbye . \x15%snd:"4065"_4000_4100\x15
@End
"""
CLEAN = {
    read_rttm: (RTTM, {"a": [(0.5, 1.75, "Zoë")], "b": [(2, 3, "007")]}),
    read_uem: (UEM, {"a": [(0, 10.5), (12, 13)]}),
    read_chat: (CHAT, ([(0.5, 1.75, "A"), (1.6, 2, "B"), (2.5, 4, "B"), (4, 4.1, "B1")], 1)),
}
SAVED_AS = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "  \n \n"),
    "no last newline": str.rstrip,
    "spaces for tabs": lambda text: text.replace("\t", "    "),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "reference"


@pytest.mark.parametrize("read", CLEAN)
@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, saved, file):
    text, expected = CLEAN[read]
    file.write_bytes(SAVED_AS[saved](text).encode())
    assert read(file) == expected


def test_rttm_comments_and_other_line_types_are_passed_over(file):
    extra = ";; made by a tool\nSPKR-INFO a 1 <NA> <NA> <NA> unknown Zoë <NA> <NA>\n"
    file.write_text(extra + RTTM.replace(" ", "\t").replace("\n", " ;; checked\n"))
    assert read_rttm(file) == CLEAN[read_rttm][1]


@pytest.mark.parametrize(
    ("read", "line", "cause"),
    [
        (read_rttm, "SPEAKER a 1 0,5 1 <NA> <NA> A <NA> <NA>", "the start is not a time"),
        (read_rttm, "SPEAKER a 1 0 -1 <NA> <NA> A <NA> <NA>", "the duration is not a time"),
        (read_rttm, "SPEAKER a 1 nan 1 <NA> <NA> A <NA> <NA>", "the start is not a time"),
        (read_rttm, "SPEAKER a 1 0 1e999 <NA> <NA> A <NA> <NA>", "the duration is not a time"),
        (read_rttm, "SPEAKER a 1 0 1 <NA> <NA> Ann Lee <NA> <NA>", "11 fields"),
        (read_rttm, "SPEAKER a 1 0 1 <NA> <NA> Ann Lee <NA>", "names cannot hold spaces"),
        (read_rttm, "SPEAKER a 1 0 1 <NA> <NA> <NA> <NA> <NA>", "should name the speaker"),
        (read_rttm, "SPEAKR a 1 0 1 <NA> <NA> A <NA> <NA>", "no RTTM line type"),
        (read_uem, "a 1 5", "3 fields"),
        (read_uem, "a 1 5 4", "before the start"),
        (read_chat, "*A:\thi \x15100_200", "not closed"),
        (read_chat, "*A:\thi \x15200_100\x15", "in that order"),
        (read_chat, "A: hi \x15100_200\x15", "a CHAT line starts with"),
        (read_chat, " *B: hi \x15100_200\x15", "a CHAT line starts with"),
    ],
)
def test_a_bad_line_is_named(read, line, cause, file):
    file.write_text(f"{CLEAN[read][0].splitlines()[0]}\n\n{line}\n")
    with pytest.raises(ValueError, match=f"reference, line 3: .*{re.escape(cause)}"):
        read(file)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(encoding, file):
    file.write_bytes(RTTM.encode(encoding))
    with pytest.raises(ValueError, match=r"line 1: .*UTF-8"):
        read_rttm(file)


def test_a_transcript_without_times_is_refused(file):
    file.write_text("@Begin\n*A:\thello . 500_1750\n@End\n")
    with pytest.raises(ValueError, match="no utterance has a time mark"):
        read_chat(file)


@pytest.mark.slow
def test_written_rttm_reads_back_here_and_in_pyannote(file):
    from pyannote.database.util import load_rttm

    rng = random.Random(1)
    edges = sorted(rng.uniform(0, 5000) for _ in range(200))
    turns = tuple((edges[i], edges[i + 1], f"s{i % 3}") for i in range(199))
    file.write_text(format_rttm("call", turns))
    expected = [(round(start, 3), round(end, 3), speaker) for start, end, speaker in turns]
    assert read_rttm(file) == {"call": expected}
    tracks = load_rttm(file)["call"].itertracks(yield_label=True)
    assert [(round(s.start, 3), round(s.end, 3), label) for s, _, label in tracks] == expected


@pytest.mark.parametrize("read", CLEAN)
def test_a_damaged_file_is_read_or_refused_by_name(read, file):
    rng, messages = random.Random(2), []
    for _ in range(300):
        data = bytearray(CLEAN[read][0].encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.choices(b"\x15\n \t*:_-.9e\xff\0", k=rng.randrange(3))
        file.write_bytes(data)
        try:
            read(file)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 50
    assert all(message.startswith(f"{file}, line ") for message in messages)
