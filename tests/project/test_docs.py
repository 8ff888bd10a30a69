"""Checks the manual and the schemas against the code, and the manual's links against its pages."""

import contextlib
import io
import json
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import jsonschema
import pytest
import yaml

from embedstream.cli.main import COMMANDS, main
from embedstream.errors import Reason
from scripts.reference import PAGES, metrics_page
from tests.support import schemas

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit):
        main([*command, "--help"])
    return shown.getvalue()


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def without_code_blocks(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors_in(text):
    """Returns the anchors that GitHub gives to a page's headings."""
    anchors, seen = set(), Counter()
    for heading in re.findall(r"^#+ +(.*)", without_code_blocks(text), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def broken_links(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_in(target.read_text()))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(page.read_text()))
    return [link for link in links if not exists(link)]


def test_the_reference_pages_are_current():
    # A fresh process makes the pages, because earlier tests have added label values to this one's metrics.
    code = "import json, scripts.reference as it; print(json.dumps({n: f() for n, f in it.PAGES.items()}))"
    pages = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert {name: (ROOT / "docs" / name).read_text() for name in PAGES} == pages, "run `make docs`"


@pytest.mark.parametrize("page", [*MANUAL, CHANGELOG], ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    assert broken_links(page) == []


def test_the_link_check_finds_missing_files_and_headings(tmp_path):
    (tmp_path / "other.md").write_text("# The `sink`, again\n## Limits\n## Limits\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-sink-again", "other.md#limits-1", "#top"]
    bad = ["gone.md", "other.md#comment", "other.md#top", "#limits"]
    (page := tmp_path / "page.md").write_text("# Top\n" + " ".join(f"[a]({link})" for link in good + bad))
    assert broken_links(page) == bad


@pytest.mark.parametrize("page", [*MANUAL, CHANGELOG], ids=name_of)
def test_commands_flags_and_metrics_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for metric in re.findall(r"\bembedstream_(?!(?:bookmarks|versions|index)\b)[a-z_]+", text):
        assert re.sub("_(bucket|sum|count)$", "", metric) in metrics_page()
    for command, rest in re.findall(rf"embedstream (dlq \w+|{'|'.join(COMMANDS)})\b([^`|\n]*)", text):
        known = re.findall(r"--[a-z-]+", help_of(*command.split()))
        assert set(re.findall(r"--[a-z-]+", rest)) <= {*known, "--help"}, command + rest


def test_the_changelog_opens_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (\S+)", CHANGELOG.read_text(), re.MULTILINE)[1] == version


def test_each_metric_is_listed_once():
    listed = re.findall(r"^\| `(\w+)`", metrics_page(), re.MULTILINE)
    assert len(listed) == len(set(listed)) > 20


def test_the_readme_lists_every_page():
    readme, *pages = MANUAL
    assert [name_of(page) for page in pages if f"]({name_of(page)})" not in readme.read_text()] == []


def test_every_dead_letter_reason_is_explained():
    assert schemas.VALIDATORS["dead-letter"].schema["properties"]["dlq.reason"]["examples"] == list(Reason)
    assert all(f"| `{reason}` |" in (ROOT / "docs" / "messages.md").read_text() for reason in Reason)


def test_the_asyncapi_document_names_every_schema_and_its_examples_hold():
    text = (schemas.SCHEMAS / "asyncapi.yaml").read_text()
    assert set(re.findall(r"\./([a-z-]+)\.schema\.json", text)) == schemas.VALIDATORS.keys()
    for validator in schemas.VALIDATORS.values():
        jsonschema.Draft202012Validator.check_schema(validator.schema)
    document = yaml.safe_load(text)
    channels = {
        operation["channel"]["$ref"].rpartition("/")[2] for operation in document["operations"].values()
    }
    assert channels == document["channels"].keys()
    for example in document["channels"]["input"]["messages"]["text"]["examples"]:
        schemas.check("input", example["payload"])
    assert not schemas.VALIDATORS["input"].is_valid({"id": 7})
