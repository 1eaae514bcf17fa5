"""Turns wikitext into plain prose."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

_MEDIA = re.compile(r":.*\.(jpe?g|png|gif|svg|tiff?|webp|og[gav]|webm|pdf)$")
_HIDDEN_TAGS = {"ref", "references", "table", "gallery", "imagemap", "timeline", "score", "graph", "mapframe"}
_VERBATIM_TAGS = {"math", "nowiki", "pre", "syntaxhighlight"}
# The wikis that show their pages in several scripts. Elsewhere `-{` is ordinary text.
_CONVERTED = {
    "ban",
    "crh",
    "gan",
    "iu",
    "kk",
    "ku",
    "mni",
    "sh",
    "shi",
    "sr",
    "tg",
    "tly",
    "uz",
    "wuu",
    "zgh",
}
_VARIANTS = re.compile(r"-\{((?:(?!-\{|\}-).)*)\}-", re.DOTALL)
_FLAGS = re.compile(r"\s*((?:[ADHNRT-]|[a-z]{2,3}(?:-[a-z]+)*)(?:\s*;\s*[\w-]+)*)?\s*\|")
_DEEPEST_VARIANTS = 10
_BREAK = "\0"  # Keeps the braces of a formula from being read as markup. XML cannot hold it.


def hidden_namespaces(language: str) -> set[str]:
    """The names, in lower case, that this wiki accepts for its File and Category namespaces."""
    from mwconstants.constants.c_namespaces import NAMESPACE_ALIASES  # type: ignore[import-untyped]

    names = ["File", "Image", "Category"]
    for name, facts in NAMESPACE_ALIASES.get(language, {}).items():
        if facts.get("canonical", name) in ("File", "Category"):
            names += [name, *facts.get("aliases", ())]
    return {name.lower() for name in names}


def plain_text(wikitext: str, language: str, hidden: Collection[str]) -> str:
    """What a reader sees, less templates, tables, footnotes, and links into the `hidden` namespaces."""
    import mwparserfromhell

    # Bold and italics are often unbalanced, which would make the parser give up on what encloses them.
    text = "".join(_prose(mwparserfromhell.parse(wikitext, skip_style_tags=True), hidden))
    if language in _CONVERTED or language.startswith("zh"):
        label = re.compile(rf"(?:^|;)\s*(?:[^;]*=>\s*)?(?:zh|{re.escape(language)})(?:-[a-z]+)*\s*:", re.I)
        for _ in range(_DEEPEST_VARIANTS):  # Innermost first.
            text, found = _VARIANTS.subn(lambda markup: _one_reading(markup[1], label), text)
            if not found:
                break
    text = re.sub(r"__[A-Z]+__", "", text.replace(_BREAK, ""))
    lines = (re.sub(r" +", " ", line).strip() for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _one_reading(rule: str, label: re.Pattern[str]) -> str:
    """The first reading in `-{FLAGS|zh-hans:...;zh-hant:...}-`. Some flags only set rules, and show nothing."""
    flags: set[str] = set()
    if found := _FLAGS.match(rule):
        flags, rule = set(re.findall(r"[\w-]+", found[1] or "")), rule[found.end() :]
    if flags & {"H", "T", "-", "D", "N"} and "A" not in flags:
        return ""
    if "R" in flags or not label.match(rule):
        return rule
    return label.split(rule)[1].strip().removesuffix(";")


def _prose(markup: Any, hidden: Collection[str]) -> Iterator[str]:
    from mwparserfromhell import nodes

    for node in markup.nodes if markup is not None else ():
        match node:
            case nodes.Text():
                yield re.sub(r"'''''|'''|''", "", node.value)
            case nodes.HTMLEntity():
                character = node.normalize()
                yield str(node) if "\ud800" <= character <= "\udfff" else character
            case nodes.Heading():
                yield from _prose(node.title, hidden)
            case nodes.ExternalLink():
                yield from _prose(node.title if node.brackets else node.url, hidden)
            case nodes.Wikilink():
                target = str(node.title).strip().lower()
                namespace, colon, _ = target.partition(":")
                is_hidden = colon and namespace.replace("_", " ").strip() in hidden
                if not is_hidden and not _MEDIA.search(target):
                    yield "".join(_prose(node.text or node.title, hidden)).removeprefix(":")
            case nodes.Tag():
                tag = str(node.tag).strip().lower()
                if tag == "br":
                    yield "\n"
                elif tag in _VERBATIM_TAGS:
                    yield str(node.contents).replace("-", f"{_BREAK}-{_BREAK}")
                elif tag not in _HIDDEN_TAGS:
                    yield from _prose(node.contents, hidden)
