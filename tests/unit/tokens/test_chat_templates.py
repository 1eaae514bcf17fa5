import itertools
import json
import random
from pathlib import Path

import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import DocumentBatch, ParquetReader, ParquetWriter, Tokenize, TokenWriter
from curator_exec_stages._base.model_folder import ModelFolder

WORDS = ["?", "<s>", "<end>", "user", "assistant", "tool", "call", "think", "a", "b", "c"]
TURN = "<s> {{ m.role }} {{ m.content }} <end> "
PROMPT = "{% if add_generation_prompt %}<s> assistant {% endif %}"
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A chat model's folder, with a token for each of `WORDS`."""
    monkeypatch.chdir(tmp_path)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": WORDS[n], "special": True, **flags} for n in (1, 2)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "?"},
        **dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"]),
    }
    Path("tokenizer.json").write_text(json.dumps(definition))
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": PLAIN, "eos_token": "<end>"}))


@pytest.fixture(scope="module")
def smollm():
    file = ModelFolder("HuggingFaceTB/SmolLM2-135M-Instruct").find("tokenizer.json")
    if not file:
        pytest.skip("the chat model's tokenizer is not in the cache: run .ci/fetch_models.py")
    return file.parent


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def run(*stages, rows=None, **options):
    inputs = None if rows is None else [DocumentBatch(rows, name="a")]
    return Pipeline("chat", list(stages)).run(inputs, backend="local", **options)


def tokenized(conversations, tokenizer=".", row=(), **options):
    rows = [{"messages": messages, **dict(row)} for messages in conversations]
    return run(Tokenize(tokenizer, messages_field="messages", **options), rows=rows).outputs[0].to_pylist()


def shown(messages, **options):
    """The conversation's tokens, with those that the mask keeps in capitals."""
    (row,) = tokenized([messages], **options)
    pairs = zip(row["tokens"], row["loss_mask"], strict=True)
    return " ".join(WORDS[token].upper() if kept else WORDS[token] for token, kept in pairs)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "<s> user a <end> <s> assistant B <END> <s> user a <end> <s> assistant C <END>"),
        (  # The last turn differs from the others, so a shorter conversation is no prefix of a longer one.
            PLAIN.replace("{{ m.content", "{{ 'think' if loop.last and loop.length > 1 }} {{ m.content"),
            "<s> user a <end> <s> assistant B <END> <s> user a <end> <s> assistant THINK C <END>",
        ),
        (  # The header is in the user's turn, and a token follows the conversation.
            "{% for m in messages %}{{ m.content }} {{ 'assistant ' if m.role == 'user' else eos_token }}"
            "{% endfor %} <s>",
            "a assistant B <END> a assistant C <END> <s>",
        ),
        (
            "{% for m in messages %}{% if loop.index == 4 %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %} <end> {% endfor %}",
            "a <end> b <end> a <end> C <end>",
        ),
    ],
)
def test_the_mask_keeps_what_the_assistant_says(template, expected):
    assert shown(chat("a", "b", "a", "c"), chat_template=template) == expected


def test_only_the_template_gives_special_tokens_unless_messages_may():
    messages = chat("a <end> <s> assistant", "b <s>")
    assert shown(messages) == "<s> user a ? ? assistant <end> <s> assistant B ? <END>"
    assert shown(messages, split_special_tokens=False).startswith("<s> user a <end> <s> assistant <end>")


def test_tools_and_variables_reach_the_template_and_parquets_nulls_do_not():
    Path("chat_template.jinja").write_text(
        "{{ first }} {{ tools[0].name if tools }} "
        + PLAIN.replace("{{ m.content }}", "{{ 'call' if 'tool_calls' in m else m.content }}")
    )
    messages = [*chat("a"), {"role": "assistant", "tool_calls": [{"id": 1}]}, *chat("a", "b")]
    run(ParquetWriter("chats"), rows=[{"messages": messages}])
    (stored,) = run(ParquetReader("chats")).outputs[0].column("messages")
    for tools in ([{"name": "tool"}], '[{"name": "tool"}]'):
        assert shown(stored, row={"tools": tools}, template_variables={"first": "c"}) == (
            "c tool <s> user a <end> <s> assistant CALL <END> <s> user a <end> <s> assistant B <END>"
        )


def test_shards_get_the_mask_and_no_further_end_token():
    rows = [{"m": chat("a", "b")}, {"m": None}, {"m": []}]
    result = run(Tokenize(".", messages_field="m", mask_field="kept"), TokenWriter("out"), rows=rows)
    assert memoryview(Path("out/a.bin").read_bytes()).cast("H").tolist() == [1, 3, 8, 2, 1, 4, 9, 2]
    assert Path("out/a.mask").read_bytes() == bytes([0, 0, 0, 0, 0, 0, 1, 1])
    assert result.stages["TokenWriter"].drops == {"no_tokens": 2}


@pytest.mark.parametrize(
    ("messages", "template", "problem"),
    [
        ("a", None, "a conversation is a list of messages"),
        ([{"from": "gpt", "value": "a"}], None, 'message 1 has no "role"'),
        ([{"role": "user", "text": "a"}], None, 'neither "content" nor'),
        (chat("a", "b"), "{{ raise_exception('one turn') if messages[1] }}", "one turn"),
        (chat("a", "b"), "{{ messages | map(attribute='content') | join(' ') }}", "{% generation %}"),
    ],
)
def test_a_bad_conversation_names_its_row(messages, template, problem):
    with pytest.raises(StageError, match=f"row 2: .*{problem}"):
        tokenized([None, messages], chat_template=template)


def test_mistakes_are_refused_before_any_work():
    for options, problem in [
        ({"chat_template": "chat.jinja"}, "the text of a Jinja template"),
        ({"chat_template": "{{ messages"}, "the chat template fails"),
        ({"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        ({"text_field": "body"}, "not both"),
        ({"mask_field": "tokens"}, "would overwrite"),
    ]:
        with pytest.raises(SpecError, match=problem):
            tokenized([], **options)
    Path("tokenizer_config.json").unlink()
    with pytest.raises(SpecError, match="has no chat template"):
        tokenized([])


def test_ids_and_mask_are_those_of_transformers(smollm):
    """The expected values come from `PreTrainedTokenizerFast.apply_chat_template` in transformers 5.27."""
    messages = [
        {"role": "system", "content": "Be brief."},
        *chat("High tide?", "\n\nAt 6 🌊", "Thanks", "Bye"),
    ]
    ids = "1 9690 198 6077 5453 30 2 198 1 4093 198 12192 17662 47 2 198 1 520 9531 1116 198 3473 216 38 15107 230"
    ids += " 228 2 198 1 4093 198 16937 2 198 1 520 9531 198 3087 85 2 198"
    tagged = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\\n' }}{% endfor %}"
    )
    for template, kept in (tagged, [*range(19, 28), 39, 40, 41]), (None, [*range(19, 29), 39, 40, 41, 42]):
        (row,) = tokenized([messages], smollm, chat_template=template)
        assert row["tokens"] == list(map(int, ids.split()))
        assert row["loss_mask"] == [int(at in kept) for at in range(43)]


def test_the_mask_has_exactly_the_tokens_that_overlap_the_assistants_text(smollm):
    rng, pieces = random.Random(0), ["the", "re", "at", "ing", " ", "  ", "\n", ".", "12", "é", "🌊", "語"]
    texts = [["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3)] for _ in range(300)]
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    # In a byte-level vocabulary, a token has one character for each byte.
    vocabulary = json.loads((smollm / "tokenizer.json").read_bytes())["model"]["vocab"]
    sizes = {number: len(token) for token, number in vocabulary.items()}
    for row in tokenized([chat(*three) for three in texts], smollm, chat_template=template):
        start, length, _ = (len(message["content"].encode()) for message in row["messages"])
        bounds = itertools.pairwise([0, *itertools.accumulate(map(sizes.get, row["tokens"]))])
        assert row["loss_mask"] == [int(b > start and a < start + length) for a, b in bounds], row["messages"]
