"""The YAML reader."""

import json
import random

import pytest
import yaml

from curator_exec import SpecError
from curator_exec._config.documents import read_document

TEXT = "# café\nname: naïve 数据\nstages:\n  - type: A\n    size: 2\n"


def read_yaml(path):
    return read_document(path).plain()


@pytest.fixture
def file(tmp_path):
    def put(data):
        (path := tmp_path / "f.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return put


@pytest.mark.parametrize(
    ("written", "value"),
    {
        "1e3": 1000,
        "1.5E3": 1500,
        "1e-3": 0.001,
        "1_000": 1000,
        "-2": -2,
        ".5": 0.5,
        "2.0": 2.0,
        "0": 0,
        "true": True,
        "FALSE": False,
        "~": None,
        "": None,
        "None": None,
        ".inf": float("inf"),
        "'1e3'": "1e3",
        '"true"': "true",
        "!!str 5": "5",
        **{
            text: text for text in ("on", "no", "007", "010", "2024-01-02", "12:30", "2024_01", "=", "12e345")
        },
        "{2: a, '3': b}": {2: "a", "3": "b"},
    }.items(),
)
def test_a_value_reads_as_people_expect(file, written, value):
    found = read_yaml(file(f"on: {written}\n"))
    assert found == {"on": value}
    assert type(found["on"]) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_a_file_was_saved_changes_neither_values_nor_lines(file, encoding, newline):
    document = read_document(file(TEXT.replace("\n", newline).encode(encoding)))
    assert document.plain() == {"name": "naïve 数据", "stages": [{"type": "A", "size": 2}]}
    assert document.data["stages"].data[0].data["size"].place.endswith("f.yaml:5")


def test_tabs_that_do_not_indent_yaml_are_white_space(file):
    assert read_yaml(file("a:\t1\t# one\nb: 2\t\n")) == {"a": 1, "b": 2}
    assert read_yaml(file(json.dumps({"a": [1, {"b": 2}]}, indent="\t"))) == {"a": [1, {"b": 2}]}


def test_an_anchor_can_be_defined_again(file):
    assert read_yaml(file("[&a 1, *a, &a 2, *a]")) == [1, 1, 2, 2]


def test_a_merge_yields_to_own_keys_and_then_to_earlier_ones(file):
    text = "---\na: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 0, <<: [*a, *b]}\n---\n"
    assert read_yaml(file(text))["c"] == {"x": 0, "y": 1, "z": 2}


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
CHAIN = "a0: &a0 1\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 1200))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", r"f.yaml:3: 'a' is given twice, first at .*f.yaml:1"),
        ("a:\n\t- 1\n", r"f.yaml:2: .*Indent with spaces"),
        ("a:\n\xa0\xa0b: 1\n", r"f.yaml:2: .*not a plain one"),
        ("a: 1\nb:\xa02\nc: 3\n", r"f.yaml:\d: .*not a plain one"),
        ("a:\xa01\nb: 2\n", r"f.yaml:2: .*not a plain one"),
        ("```yaml\na: 1\n```\n", r"f.yaml:1: .*Markdown fence"),
        ('{\n// note\n"a": 1}', r"f.yaml:3: .*A comment starts with #"),
        ("a: 1\npath: *.jsonl\n", r"f.yaml:2: .*in quotes"),
        ("a: note: this\n", r"f.yaml:1: .*in quotes"),
        ('a: "C:\\data"\n', r"f.yaml:1: .*single quotes"),
        ("a: {{ template }}\n", r"f.yaml:1: .*in quotes"),
        ("a: [1, 2\nb: 3\n", r"f.yaml:2: .*from line 1"),
        ("a: 1\n---\nb: 2\n", r"f.yaml:3: a second document"),
        ("a: !!python/name:print\n", r"f.yaml:1: tags"),
        ("zone: !east\n", r"f.yaml:1: .*starts with ! in quotes"),
        ("a: &a [*a]\n", r"f.yaml:1: .*nested"),
        ("a: 1\nb: *jsonl\n", r"f.yaml:2: .*undefined alias.*in quotes"),
        ("a: {<<: 1}\n", r"f.yaml:1: << takes a mapping"),
        ("a: 1\nb: café\n".encode("cp1252"), r"f.yaml:2: .*save the file as UTF-8"),
        ("a: 1\nb: 2\x1a\n", r"f.yaml:2: the control character"),
        pytest.param("[" * 100_000, "f.yaml:1: .*nest", id="deep"),
        pytest.param(CHAIN, "nested 50 deep", id="deep-by-aliases"),
        pytest.param(BOMB, "1,000,000 values", id="large-by-aliases"),
        pytest.param(b"#" * (16 * 2**20 + 1), "16 MiB at most", id="large"),
    ],
)
def test_a_fault_is_named_with_its_line(file, data, message):
    with pytest.raises(SpecError, match=message):
        read_yaml(file(data))


def test_a_folder_is_no_file(tmp_path):
    with pytest.raises(SpecError, match="Is a directory"):
        read_yaml(tmp_path)


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind == 3:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return {f"k{rng.random()}": random_value(rng, depth + 1) for _ in range(rng.randrange(4))}
    text = "".join(rng.choices("ab :#'\"\\\n\t-[{é数😀", k=rng.randrange(8)))
    return [rng.choice([None, True, False, rng.randrange(-(10**20), 10**20)]), rng.uniform(-9, 9), text][kind]


def test_what_a_library_writes_reads_back(file):
    rng = random.Random(1)
    for _ in range(60):
        value = {"top": random_value(rng)}
        assert read_yaml(file(json.dumps(value))) == value
        assert read_yaml(file(yaml.safe_dump(value, allow_unicode=True))) == value


def test_a_damaged_file_is_read_or_refused_with_its_line(file):
    rng, messages = random.Random(2), []
    for _ in range(300):
        data = bytearray(f"{TEXT}x: &x {{a: [1, 'b']}}\ny: {{<<: *x}}\n".encode())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice(b"\0\t\n\r :-[]{}&*!|>'\"%?,\xff\\")
        try:
            read_yaml(path := file(bytes(data)))
        except SpecError as error:
            messages.append(str(error))
    assert 30 < len(messages) < 300
    assert all(message.removeprefix(f"{path}:").partition(":")[0].isdigit() for message in messages)


@pytest.mark.parametrize(
    ("written", "value"),
    {
        "out/${MONTH}": "out/01",
        "${COUNT}": 4,
        "'${COUNT}'": "4",
        "${ODD}": "a: [b] # ${COUNT}",
        "${UNSET:-raw}/${COUNT:-9}": "raw/4",
        "${EMPTY:-all}": "all",
        "costs $${price}, $5 or ${2}": "costs ${price}, $5 or ${2}",
    }.items(),
)
def test_a_variable_is_filled_in(file, monkeypatch, written, value):
    for name, text in {"MONTH": "01", "COUNT": "4", "ODD": "a: [b] # ${COUNT}", "EMPTY": ""}.items():
        monkeypatch.setenv(name, text)
    assert read_yaml(file(f"a: {written}\n")) == {"a": value}


@pytest.mark.parametrize(
    ("written", "message"),
    {
        "out/${UNSET}": "the environment variable UNSET is not set",
        "out/${EMPTY}": "the environment variable EMPTY is empty",
        "${oc.env:HOME}": r"\$\{oc.env:HOME\} is neither",
        "{path: out/${EMPTY}}": r".*put a value with \$\{...\} in quotes",
    }.items(),
)
def test_a_variable_that_cannot_be_filled_in_is_refused(file, monkeypatch, written, message):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(SpecError, match=f"f.yaml:2: {message}"):
        read_yaml(file(f"name: x\na: {written}\n"))
