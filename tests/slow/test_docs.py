"""Each page of the manual does what it says when it is followed in an empty folder, and the site builds."""

import ast
import http.server
import inspect
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import curator_exec
import curator_exec_stages
from curator_exec._cli.main import main

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("tutorials/**/README.md"))]
# These keep the default backend. The others use `local`, which starts sooner, unless CURATOR_EXEC_BACKEND is set.
ON_DEFAULT_BACKEND = ("README.md", "first-hour.md")


def all_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def blocks(page, language):
    return [text for marked, text in all_blocks(page) if marked == language]


def pages_with(*languages, among=PAGES):
    found = [page for page in among if any(blocks(page, language) for language in languages)]
    return pytest.mark.parametrize("page", found, ids=lambda page: str(page.relative_to(ROOT)))


def run(*command, cwd, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**variables, **os.environ, "PATH": path} | {
        k: v for k, v in variables.items() if "BACKEND" not in k
    }
    done = subprocess.run(
        [sys.executable, *command], cwd=cwd, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script_of(page):
    """One Python program that takes the page's steps in order."""
    steps = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for language, text in all_blocks(page):
        if language == "python":
            steps.append(text)
        elif language == "sh":
            steps.append(f"_subprocess.run(['sh', '-ec', {text!r}], check=True)")
        elif language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            steps.append(f"_pathlib.Path({named[1]!r}).write_text({text!r})")
    return "\n".join(steps)


class Rater(http.server.BaseHTTPRequestHandler):
    """Stands in for an LLM server, and gives every page a 4."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"content": '{"score": 4}'}}
        body = json.dumps({"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def llm_url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Rater) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pages_with("python", "sh", among=MANUAL)
def test_a_page_can_be_followed(page, llm_url, tmp_path):
    from huggingface_hub import try_to_load_from_cache

    for model in re.findall(r'Tokenize\("(.*?)"', "".join(blocks(page, "python"))):
        if not try_to_load_from_cache(model, "tokenizer.json"):
            pytest.skip(f"{model} is not fetched: run .ci/fetch_models.py")
    (tmp_path / "example.py").write_text(script_of(page))
    backend = {} if page.name in ON_DEFAULT_BACKEND else {"CURATOR_EXEC_BACKEND": "local"}
    printed = run("example.py", cwd=tmp_path, OPENAI_BASE_URL=llm_url, HF_HUB_OFFLINE="1", **backend)
    for text in blocks(page, "text"):
        assert text in printed.replace(str(tmp_path), "/data")


@pages_with("yaml")
def test_yaml_pipelines_load(page, tmp_path):
    for text in blocks(page, "yaml"):
        if re.search(r"^stages:", text, re.M):
            (tmp_path / "example.yaml").write_text(text)
            assert main(["explain", str(tmp_path / "example.yaml"), "--backend", "local"]) == 0


@pages_with("py")
def test_examples_that_cannot_run_here_pass_valid_arguments(page):
    public = {name: module for module in (curator_exec, curator_exec_stages) for name in module.__all__}
    for node in ast.walk(ast.parse("\n".join(blocks(page, "py")))):
        if isinstance(node, ast.Call) and (name := getattr(node.func, "id", None)) in public:
            keywords = {keyword.arg: None for keyword in node.keywords}
            inspect.signature(getattr(public[name], name)).bind(*node.args, **keywords)


def test_troubleshooting_quotes_real_messages():
    sources = (
        file for folder in ("curator_exec", "backends", "stages") for file in (ROOT / folder).rglob("*.py")
    )
    texts = "\n".join(
        node.value
        for file in sources
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.M)
    assert quoted
    assert [message for message in quoted if message not in texts] == []


def test_the_stage_library_lists_every_stage():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "stage-library.md").read_text()))
    kinds = (curator_exec.ProcessingStage, curator_exec.CompositeStage)
    stages = {n for n in curator_exec_stages.__all__ if issubclass(getattr(curator_exec_stages, n), kinds)}
    assert stages - listed == set()


def test_links_lead_somewhere():
    """In plain Markdown. The site's own links are checked when it is built."""

    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_site_builds_strictly_with_a_reference_of_every_name(tmp_path):
    run("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    entries = json.loads((tmp_path / "search" / "search_index.json").read_text())["docs"]
    titles = {entry["title"] for entry in entries if entry["location"].startswith("reference/")}
    assert {*curator_exec.__all__, *curator_exec_stages.__all__, "run", "why"} - titles == set()


def test_the_backend_guide_installs_as_a_plug_in_and_conforms(tmp_path):
    guide, site = ROOT / "docs" / "writing-a-backend.md", tmp_path / "site"
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text(blocks(guide, "toml")[0])
    (project / "processes_backend.py").write_text(blocks(guide, "py")[0])
    (tmp_path / "test_processes.py").write_text(blocks(guide, "py")[1])
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    run("-m", "pip", "install", *offline, "--target", site, project, cwd=tmp_path)
    printed = run("-m", "pytest", "-q", "test_processes.py", cwd=tmp_path, PYTHONPATH=str(site))
    assert int(re.search(r"(\d+) passed", printed)[1]) > 20
