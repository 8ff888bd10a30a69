"""Finds a document's title: in its front matter, its <title>, its first heading, or else its file's name."""

import contextlib
import html
import re
import tomllib
from pathlib import PurePosixPath

import yaml

from embedstream.documents.markup.markdown import markdown_to_html
from embedstream.documents.markup.page import MAX_HEADING_LENGTH
from embedstream.documents.markup.source import split_front_matter
from embedstream.errors import BadMessage

_MAX_TITLE_SOURCE = 2000  # how many characters we parse of a title, which may hold escapes and entities
# We render only the start of a Markdown file, and try a longer start if the shorter one has no heading.
_MARKDOWN_STARTS = (512, 16_384)
# Matches the title's line and its continuation lines. We parse only those, since other keys may be invalid.
_TITLE_ENTRY = re.compile(r"^title ?([:=])(.*+(?>\n++[ \t].*+)*+)", re.M | re.I)
# Matches a title or a heading, or a part of the page to pass over. Each match consumes what it has scanned,
# so the time is linear.
_TITLE_ELEMENT = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style|svg|template)(?:\s[^<>]*+)?(?<!/)>.*?(?:</\1|\Z)"
    r"|<(title|h[1-6])(?:\s[^<>]*+)?>(.*?)(?:</title|</h[1-6]|\Z)",
    re.I | re.S,
)
_LINE_BREAK, _TAG = re.compile(r"<br\s*+/?>", re.I), re.compile(r"</?[A-Za-z!][^<>]*+>")
_ANCHOR = re.compile(r" ?(?:\{:? ?#[^{}]*+\}|¶)$")  # as in "# Refunds {#refunds}", or Sphinx's permalink
_SPACE = re.compile(r"[\s\x00-\x1f\u200b]++")


def title_of(text: str, file_format: str, path: str) -> str:
    front_matter, body = split_front_matter(text)
    title = _front_matter_title(front_matter)
    if not title and file_format == "html":
        title = _html_title(body)
    elif not title and file_format == "markdown":
        title = _markdown_title(body)
    return title or PurePosixPath(path.removesuffix(".gz")).stem


def _front_matter_title(front_matter: str) -> str:
    if not (entry := _TITLE_ENTRY.search(front_matter)):
        return ""
    separator, title = entry[1], entry[2][:_MAX_TITLE_SOURCE]
    # Authors often write what is not valid YAML, as in "title: Refunds: a guide". We take that literally.
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError, RecursionError):
        if separator == "=":
            parsed = tomllib.loads(f"title ={title}")["title"]
        else:  # BaseLoader builds only strings, lists and maps.
            parsed = yaml.load(f"title:{title}", yaml.BaseLoader)["title"] if title[:1].isspace() else title
        title = parsed if isinstance(parsed, str) else title
    return _one_line(title)


def _markdown_title(body: str) -> str:
    for length in _MARKDOWN_STARTS:
        start = body if len(body) <= length else body[:length].rpartition("\n")[0]
        with contextlib.suppress(BadMessage):  # The worker reports markup that is over its limits.
            if (title := _html_title(markdown_to_html(start))) or len(body) <= length:
                return title
    return ""


def _html_title(source: str) -> str:
    for found in _TITLE_ELEMENT.finditer(source):
        if content := found[3]:
            if found[2].lower() != "title":  # Within <title>, a tag is plain text.
                content = _TAG.sub("", _LINE_BREAK.sub(" ", content))
            if title := _ANCHOR.sub("", _one_line(html.unescape(content.strip()[:_MAX_TITLE_SOURCE]))):
                return title
    return ""


def _one_line(text: str) -> str:
    # An escape in front matter can give a lone surrogate, which a message cannot hold.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _SPACE.sub(" ", text).strip()[:MAX_HEADING_LENGTH].rstrip()
