"""Pipelines in YAML."""

import copy
import json
import math
import os
import random
from pathlib import Path

import pytest

from curator_exec._config.yaml_job import load_config
from curator_exec._spec import compiler


def test_a_file_runs_classes_functions_and_factories_on_its_inputs(write, command, saved):
    file = """
        inputs: [1, 3]
        stages:
          - {type: "mine:Add", amount: 2}
          - {type: "mine:adder", amount: -1}
          - mine:invert
          - {type: "mine:Save", path: out}
    """
    assert command("run", write("p.yaml", file)).status == 0
    assert saved() == [0.25, 0.5]


def test_ready_made_stages_are_found_by_name(write, command):
    write("raw/a.jsonl", '{"text": "one two three"}\n{"text": "one"}\n')
    file = """
        stages:
          - {type: JsonlReader, path: raw}
          - {type: WordCountFilter, min_words: 2}
          - {type: JsonlWriter, path: 2024.10}
    """
    assert command("run", write("p.yaml", file)).status == 0
    assert [p.read_text() for p in Path("2024.10").glob("*.jsonl")] == ['{"text": "one two three"}\n']


def test_a_module_beside_the_file_is_found_from_another_folder(write, explained):
    write("job/beside.py", "from mine import Add as Plus")
    assert explained(write("job/tidy.yaml", "stages: ['beside:Plus']"))["pipeline"] == "tidy"


def test_nested_settings_change_only_what_they_name(write, settings):
    file = """
        x-usual: &usual {retries: 2}
        stages:
          - type: mine:Embed
            name: embed
            with:
              <<: *usual
              max_workers: 1e1
              resources: {gpus: 1, custom: {other: 2}}
              placement: {exclude_head: yes}
              env: {LEVEL: 1.10, DEBUG: true, GONE: null}
              labels: {generation: 04}
    """
    found = settings(write("p.yaml", file))["embed"]
    assert (found["retries"], found["max_workers"], "num_workers" in found) == (2, 10, False)
    assert (found["resources"]["cpus"], found["resources"]["gpus"]) == (2, 1)
    assert found["resources"]["custom"] == {"chips": 1, "other": 2}
    assert found["placement"]["exclude_head"] is True
    assert found["env"] == {"KEPT": "1", "LEVEL": "1.10", "DEBUG": "true"}
    assert found["labels"] == {"generation": "04"}


def test_a_composites_settings_go_to_its_children(write, settings):
    file = "stages: [{type: 'mine:Both', with: {first: {retries: 3}, Embed: {resources: {cpus: 1}}}}]"
    found = settings(write("p.yaml", file))
    assert (found["first"]["retries"], found["Embed"]["retries"]) == (3, 0)
    assert (found["Embed"]["resources"]["cpus"], found["Embed"]["resources"]["gpus"]) == (1, 0.5)


@pytest.mark.parametrize("kind", ["Typed", "Derived"])
@pytest.mark.parametrize(
    ("line", "value"),
    [
        *((f"text: {text}", text) for text in ("007", "1.10", "1e3", "no", "true", "2024-01-02", "~")),
        ("count: 007", 7),
        ("count: 1e3", 1000),
        ("count: 2.0", 2),
        ("count: '12'", 12),
        ("share: 5e-1", 0.5),
        ("share: inf", math.inf),
        ("switch: on", True),
        ("switch: 'false'", False),
        ("plain_switch: no", False),
        ("optional: None", None),
        ("names: [no, en, 1.10]", ["no", "en", "1.10"]),
        ("names: en", ["en"]),
        ("pair: [1, 2]", (1, 2)),
        ("folder: 2024", Path("2024")),
        ("limits: {2: 0.2, '3': 1}", {2: 0.2, 3: 1}),
        ("function: json:loads", json.loads),
        ("anything: {a: [1e3, no, 007]}", {"a": [1000, "no", "007"]}),
    ],
)
def test_an_argument_is_read_as_its_declared_type(write, kind, line, value):
    with load_config(write("p.yaml", f"stages:\n- type: mine:{kind}\n  {line}"), []) as job:
        found = job.pipeline.stages[0].given[line.partition(":")[0]]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("type: JsonReader", "2: there is no stage type 'JsonReader'. Did you mean 'JsonlReader'?"),
        ("type: DocumentBatch", "2: there is no stage type 'DocumentBatch'"),
        ("type: mine:Ad", "2: mine has no 'Ad'. Did you mean 'Add'?"),
        ("type: minee:Add", "2: there is no module 'minee' beside the file, in the current folder or"),
        ("type: mine.Add", "2: 'mine.Add': use module:name, as in mine:Add"),
        ("type: mine:undecorated", "2: 'undecorated' is not a stage: decorate it with @stage"),
        ("type: mine:Broken", "2: KeyError: 'no model' (at "),
        ("type: 3", "2: type=3: use a stage's class name"),
        ("typ: mine:Add", "2: a stage needs the key 'type', not 'typ'"),
        ("type: mine:Save", "2: stage 'Save' needs 'path'"),
        ("type: mine:Save|pth: x", "3: stage 'Save' has no 'pth'. Did you mean 'path'?\n"),
        ("type: mine:Derived|cuont: 1", "3: stage 'Derived' has no 'cuont'. Did you mean 'count'?"),
        ("type: mine:invert|amount: 1", "3: stage 'invert' has no 'amount'"),
        ("type: mine:Add|num_workers: 2", "3: num_workers is a setting: put it under `with:`"),
        ("type: mine:Add|wiht: {retries: 1}", "3: unknown key 'wiht'. Did you mean 'with'?"),
        ("type: mine:Add|with: 3", "3: with takes `key: value` entries"),
        (
            "type: mine:Add|with:|  retires: 1",
            "4: stage 'Add' has no setting 'retires'. Did you mean 'retries'?",
        ),
        ("type: mine:Add|with:|  retries: 1|  num_workers: 0", "5: stage 'Add': num_workers=0: use a whole"),
        ("type: mine:Add|with:|  resources:|    cpu: 1", "5: resources has no 'cpu'. Did you mean 'cpus'?"),
        ("type: mine:Add|with:|  resources:|    gpus: 1.5", "5: stage 'Add': resources.gpus=1.5: use a"),
        ("type: mine:Add|with: {num_workers: 1, max_workers: 2}", "3: stage 'Add': num_workers=1 and max_"),
        ("type: mine:Gather|with: {retries: 1}", "3: stage 'Gather': retries=1: a barrier has no workers"),
        ("type: mine:Both|with: {frist: {}}", "3: stage 'Both' has no child 'frist'. Did you mean 'first'?"),
        ("type: mine:Both|with: {retries: 1}", "3: stage 'Both' has no child 'retries'. It is a composite"),
        ("type: mine:Typed|share: 0,8", "3: share='0,8': use a number"),
        ("type: mine:Typed|count: 1.5", "3: count=1.5: use a whole number"),
        ("type: mine:Typed|count: true", "3: count=true: use a whole number"),
        ("type: mine:Typed|switch: maybe", "3: switch='maybe': use true or false"),
        ("type: mine:Typed|text:", "3: text=None: use text"),
        ("type: mine:Typed|text: [a]", "3: text=['a']: use text"),
        ("type: mine:Typed|optional: false", "3: optional=false: use text, or null"),
        ("type: mine:Typed|colour: rde", "3: 'rde' is no Colour. Did you mean 'red'?"),
        ("type: FuzzyDedup|ngram: 3|threshold: 8", "4: stage 'FuzzyDedup': threshold=8: use a number"),
    ],
)
def test_a_fault_in_a_stage_is_named_with_its_line(write, refusal, lines, message):
    file = write("p.yaml", "stages:\n- " + lines.replace("|", "\n  "))
    assert refusal("run", file).startswith(f"curator-exec: error: p.yaml:{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: expected a pipeline"),
        ("- type: mine:Add", "1: expected a pipeline"),
        ("name: x", "1: expected `stages:`"),
        ("name: x\nstages: {type: 'mine:Add'}", "2: expected `stages:`"),
        ("stage: ['mine:Add']", "1: unknown key 'stage'. Did you mean 'stages'?"),
        (
            "stages: ['mine:Add']\ncheckpoint-dir: c",
            "2: unknown key 'checkpoint-dir'. Did you mean 'checkpoint_dir'?",
        ),
        ("stages: ['mine:Add']\ninputs: data.jsonl", "2: inputs takes a list"),
        ("stages: ['mine:Add']\ngrace_s: -1", "2: grace_s=-1: use a number of seconds"),
        ("stages: ['mine:Add']\nkeep_failed: true", "2: keep_failed=true: use "),
        ("stages: ['mine:Add']\nbackend: {num_cpus: 1}", "2: backend takes a name"),
        ("stages: [{type: 'mine:Add', name: a}, {type: 'mine:Add', name: a}]", "1: 2 stages are named 'a'"),
    ],
)
def test_a_fault_at_the_top_is_named_with_its_line(write, refusal, text, message):
    assert f"p.yaml:{message}" in refusal("run", write("p.yaml", text))


def test_every_fault_is_listed_at_once(write, refusal):
    file = """
        fuse: sometimes
        stages:
          - type: Nothing
          - type: mine:Add
            amont: 1
            with: {retires: 1}
          - type: mine:Add
            with: {batchsize: 1, resources: {cpu: 1}}
    """
    message = refusal("run", write("p.yaml", file), "--set", "Nothing.path=x")
    assert sorted(line.split(":")[1] for line in message.splitlines()[1:]) == ["1", "3", "5", "8", "8"]


def test_a_value_of_any_wrong_shape_is_refused_with_its_line(write, command):
    tuning = {"resources": {"cpus": 1, "custom": {"a": 1}}, "placement": {"group": None}, "env": {"A": "b"}}
    good = {
        "name": "n",
        "inputs": [1],
        "backend": {"name": "local"},
        "key": "json:dumps",
        "fuse": True,
        "stages": [
            {"type": "mine:Typed", "name": "t", "names": ["a"], "limits": {"1": 2}, "with": tuning},
            {"type": "mine:Both", "with": {"name": "b", "first": {"num_workers": 1, "on_error": "skip"}}},
        ],
    }

    def slots(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from slots(node[key])

    rng, refused = random.Random(3), 0
    for _ in range(50):
        node, key = rng.choice(list(slots(config := copy.deepcopy(good))))
        node[key] = rng.choice(
            [None, True, -1, 0.5, "", " ", "x", ":", "a:b", [], [[]], [None], {}, {"x": {}}]
        )
        done = command("explain", write("p.json", json.dumps(config, indent=1)), "--backend", "local")
        assert done.status == 0 or (done.status == 2 and "p.json:" in done.err), (config, done.err)
        assert "Error: " not in done.err, (config, done.err)
        refused += done.status == 2
    assert 15 < refused < 50


def test_a_run_compiles_once_and_lists_once(write, command, monkeypatch):
    write("raw/a.jsonl", '{"text": "one"}\n')
    calls = []
    for owner, name in ((compiler, "compile_members"), (os, "scandir")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, **k: calls.append(str(a[0])) or real(*a, **k))
    file = write(
        "p.yaml", "name: once\nstages: [{type: JsonlReader, path: raw}, {type: JsonlWriter, path: out}]"
    )
    assert command("explain", file, "--backend", "local").status == 0
    assert not [call for call in calls if call.endswith("raw")]
    calls.clear()
    assert command("run", file, "--set", "JsonlReader.retries=1", "--checkpoint-dir", "c").status == 0
    assert [Path(call).name for call in calls if call.endswith(("once", "raw"))] == ["once", "raw"]


def test_an_argument_with_a_type_is_built_unless_it_is_data(write):
    file = """
        stages:
          - {type: WordCountFilter, min_words: 1, write_dropped: {type: JsonlWriter, path: dropped}}
          - {type: "mine:Typed", anything: [{type: "mine:Add", amount: 007}, {type: "xsd:string"}, {type: object}]}
    """
    with load_config(write("p.yaml", file), []) as job:
        first, second = job.pipeline.stages
    assert Path(first.write_dropped.path) == Path("dropped").absolute()
    built, *data = second.given["anything"]
    assert (built.amount, data) == (7, [{"type": "xsd:string"}, {"type": "object"}])


def test_a_plug_in_converts_another_librarys_stages_and_pipelines(write, command, plug_ins, saved):
    file = "backend: local\ninputs: [1]\nstages: [{type: 'plug_ins:Foreign', amount: 2}, {type: 'mine:Save', path: out}]"
    assert command("run", write("p.yaml", file)).status == 0
    assert saved() == [3]
    script = write("p.py", "import plug_ins\npipeline, inputs = [plug_ins.Foreign(5)], [1]")
    assert "+ 6" in command("preview", script).out


@pytest.mark.parametrize("name", ["words.txt", "lists/words.csv.gz", "blocklist"])
def test_a_file_name_is_not_taken_for_a_list_of_one_word(write, refusal, explained, name):
    write("blocklist", "casino\n")
    write("words.py", "from mine import Add\ndef block(words: list[str]):\n    return Add(len(words))")
    file = "stages: [{type: 'words:block', words: %s}]"
    assert "looks like a file's name" in refusal("run", write("p.yaml", file % name))
    for meant in (f"[{name}]", "example.com"):
        assert explained(write("p.yaml", file % meant))["fits"]


def test_a_variable_is_not_shown_in_a_refusal(write, refusal, monkeypatch):
    monkeypatch.setenv("LOOKUP", "made-up-" + "x" * 80)
    said = refusal("run", write("p.yaml", "stages: [{type: WordCountFilter, min_words: '${LOOKUP}'}]"))
    assert "min_words='${LOOKUP}'" in said
