import gzip
import random

import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import DocumentBatch, UrlFilter

LISTED = [
    "example.com",
    "*.Ads.net.",
    "straße.de",
    "xn--bcher-kva.ch",
    "https://pier.org/",
    "10.1.2.3",
    "fe80::1",
]
DROPPED = [
    "https://example.com",
    "HTTP://user:pw@WWW.Example.COM.:8080/a?b#c",
    "example.com/path",
    "//a.b.ads.net/x",
    " <http://ads.net> ",
    "http:example.com",
    "http://example.com\\@ferry.org/",
    "http://ex%61mple.com/",
    "http://ｅｘａｍｐｌｅ。com/",
    "https://xn--strae-oqa.de/",
    "https://BÜCHER.ch/",
    "ftp://pier.org:21",
    "http://10.1.2.3/",
    "http://[FE80::1]:80/",
]
KEPT = [
    "https://notexample.com",
    "https://example.com.ferry.org",
    "https://example.com@ferry.org",
    "https://ferry.org/example.com?u=http://example.com",
    "ferry.org/?u=http://example.com",
    "https://strasse.de",
    "http://[broken",
    "",
    None,
]


def kept(stage, urls, **options):
    batch = DocumentBatch([{"url": url} for url in urls])
    result = Pipeline("p", [stage]).run([batch], backend="local", **options)
    return result.outputs[0].column("url"), result.stages["UrlFilter"]


def test_a_host_is_dropped_if_it_is_or_is_under_a_listed_domain():
    urls, stats = kept(UrlFilter(LISTED), DROPPED + KEPT)
    assert urls == KEPT
    assert (stats.drops, stats.metrics) == ({"listed_domain": len(DROPPED)}, {"no_host": 2})


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("domains", str.encode),
        ("a.txt", lambda text: text.replace("\n", " \r\n").encode("utf-8-sig")),
        ("a.txt", lambda text: text.encode("utf-16")),
        ("a.gz", lambda text: gzip.compress(text.encode())),
        ("hosts", lambda text: "".join(f"0.0.0.0\t{name} # ads\n" for name in LISTED).encode()),
    ],
    ids=range(5),
)
def test_a_file_as_people_save_it(tmp_path, name, save):
    (tmp_path / name).write_bytes(save("# Blocked\n\n" + "\n".join(LISTED)))
    assert kept(UrlFilter(tmp_path / name), DROPPED + KEPT)[0] == KEPT


def test_it_agrees_with_comparing_every_pair():
    rng = random.Random(0)
    names = [".".join(rng.choices(["a", "b", "ab", "a-b", "c"], k=rng.randint(2, 5))) for _ in range(600)]
    listed, hosts = names[:30], names[30:]
    expected = [host for host in hosts if not any(host == d or host.endswith(f".{d}") for d in listed)]
    assert kept(UrlFilter(listed), hosts)[0] == expected
    assert 0 < len(expected) < len(hosts)


def test_an_edited_list_is_noticed_on_resume(tmp_path):
    for listed, other in (("a.org", "b.org"), ("b.org", "a.org")):
        (tmp_path / "list").write_text(listed)
        stage = UrlFilter(tmp_path / "list")
        assert kept(stage, ["a.org", "b.org"], checkpoint_dir=tmp_path / "c", on_change="redo")[0] == [other]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(SpecError, match=r"example\.com is no file\. For one domain, give a list"):
        kept(UrlFilter("example.com"), [""])
    with pytest.raises(SpecError, match=r"'example\.com/page', which is no domain"):
        UrlFilter(["example.com/page"])
    for content, message in (
        ("a.org\n<html>\n", "list, line 2 is no domain"),
        ("# None\n", "list lists no domain"),
    ):
        (tmp_path / "list").write_text(content)
        with pytest.raises(StageError, match=message):
            kept(UrlFilter(tmp_path / "list"), [""])
    with pytest.raises(StageError, match=r"no row has the field 'meta\.link'"):
        kept(UrlFilter(["a.org"], "meta.link"), ["a.org"])
