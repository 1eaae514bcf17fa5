"""MkDocs hooks that generate the reference, and add the README, the changelog and the tutorials to the site."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import os
import posixpath
import re
from pathlib import Path
from typing import Any
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

from curator_exec._cli.flags import parse_flags

_ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
# Fences, headings and links are matched first, so that the names in them are left alone.
_NAME = re.compile(r"(?s:```.*?```)|^#.*|\[[^\]\n]*\]\([^)]*\)|`(\w+)`|`[^`\n]*`", re.MULTILINE)

# The title of each reference page, and its public modules. For the stage library, the packages that define the names.
_PAGES = {
    "Pipelines and stages": "curator_exec",
    "Rows and base classes": "_documents _base",
    "Readers and writers": "_formats",
    "Downloads": "_download",
    "Filters": "_filters",
    "Deduplication": "_dedup",
    "Models": "_inference",
    "Sampling and joining": "_sampling",
    "Tokens": "_tokens",
    "Images and audio": "_images _audio",
    "Pool": "curator_exec.pool",
    "Backends": " ".join(
        f"curator_exec_backends.{name}"
        for name in ("multiprocess", "ray_data", "ray_actor_pool", "xenna", "local", "spark", "nemo_curator")
    ),
    "Toolkit and storage": "curator_exec.toolkit curator_exec.storage curator_exec.persistence",
    "Backend protocol": "curator_exec.backend curator_exec.testing curator_exec_backends.testing",
}
_COMMAND = "reference/command.md"


def on_config(config: MkDocsConfig) -> None:
    """Add the generated pages to the last part of the navigation."""
    config.nav[-1]["Reference"] += [_COMMAND, *map(_address, _PAGES)]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the generated pages, and each file outside docs/ that a page links to."""
    add = functools.partial(File.generated, config, inclusion=InclusionLevel.INCLUDED)
    pending = [_ROOT / "README.md", *_ROOT.glob("docs/*.md")]
    for path in pending:
        if not files.get_file_from_path(address := _site_path(path)):
            files.append(file := add(address, abs_src_path=str(path)))
            if path.is_relative_to(_ROOT / "tutorials"):
                file.inclusion = InclusionLevel.NOT_IN_NAV
        if path.suffix == ".md":
            linked = {(path.parent / link).resolve() for link in _LINK.findall(_prose(path))}
            pending += sorted(target for target in linked if target.is_file() and target not in pending)
    files.append(add(_COMMAND, content=_command_page()))
    for title, names in _public_names().items():
        sections = "\n".join(_section(name, *found) for name, found in names.items())
        files.append(add(_address(title), content=f"# {title}\n\n{sections}"))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Point links at the site's paths, and link the first mention of each public name to its reference."""
    if not page.file.abs_src_path:
        return markdown
    source, folder = Path(page.file.abs_src_path), posixpath.dirname(page.file.src_uri) or "."
    unlinked = {
        name: _address(title)
        for title, names in _public_names().items()
        for name in names
        if name[0].isupper() or "_" in name or name in ("adapt", "observe", "untracked")
    }

    def moved(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return posixpath.relpath(_site_path(target), folder) if target.is_file() else link[0]

    def linked(match: re.Match[str]) -> str:
        address = unlinked.pop(match[1], None)
        return (
            f"[{match[0]}]({posixpath.relpath(address, folder)}#{match[1].lower()})" if address else match[0]
        )

    return _NAME.sub(linked, _LINK.sub(moved, markdown))


def _prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def _site_path(path: Path) -> str:
    relative = path.relative_to(_ROOT).as_posix()
    return "index.md" if relative == "README.md" else relative.removeprefix("docs/")


def _address(title: str) -> str:
    return f"reference/{title.lower().replace(' ', '-')}.md"


@functools.cache
def _public_names() -> dict[str, dict[str, tuple[str, Any]]]:
    """For each page, its names, each with the public module that exports it and its value."""
    pages: dict[str, dict[str, tuple[str, Any]]] = {title: {} for title in _PAGES}
    title_of = {part: title for title, parts in _PAGES.items() for part in parts.split()}
    for public in ["curator_exec_stages", *(part for part in title_of if not part.startswith("_"))]:
        module = importlib.import_module(public)
        for name in module.__all__:
            value = getattr(module, name)
            pages[title_of.get(public) or title_of[value.__module__.split(".")[1]]][name] = public, value
    return pages


def _section(name: str, public: str, value: Any) -> str:
    is_defined = inspect.isclass(value) or inspect.isfunction(value)
    call = f"\n\n{_signature(name, value)}" if is_defined and not _is_plain_error(value) else ""
    # These inherit their hooks from a private class.
    options = "    options: {inherited_members: true}\n" * (name in ("ProcessingStage", "Barrier"))
    return f"## {name}\n\n```python\nfrom {public} import {name}{call}\n```\n\n::: {public}.{name}\n{options}"


def _is_plain_error(value: Any) -> bool:
    return inspect.isclass(value) and not inspect.isfunction(value.__init__)


def _signature(name: str, value: Any) -> str:
    """The call with its defaults. It is read from the live object, as attrs and dataclasses make theirs at run time."""
    signature = inspect.signature(value)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    text = re.sub(r"=(NOTHING|<[^=]*?>)(?=[,)])", "=...", text)
    if len(name + text) <= 76:
        return name + text
    arguments = re.sub(r", (?=\*|/|\w+(=|,|$))(?![^(]*\))", ",\n    ", text[1:-1])
    return f"{name}(\n    {arguments},\n)"


def _command_page() -> str:
    overview = _help()
    sections = (
        f"## {command}\n\n```text\n{_help(command)}```\n"
        for command in re.findall(r"^    (\w+)", overview, re.MULTILINE)
    )
    return f"# The command\n\n```text\n{overview}```\n\n" + "\n".join(sections)


def _help(*command: str) -> str:
    printed = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="84"),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(SystemExit),
    ):
        parse_flags([*command, "--help"])
    return printed.getvalue()
