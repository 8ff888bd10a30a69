import random

import pytest

from embedstream.files.titles import title_of


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("---\ntitle: Refunds # draft\n---\n# Other", "Refunds"),
        ("---\nid: a\ntitle: 'It''s #1'\n---\n", "It's #1"),
        ('---\ntitle: "Caf\\u00e9 \\ud83d\\ude00 \\ud83d"\n---\n', "Café \U0001f600 \ufffd"),
        ("---\ntitle: >-\n  Two\n  lines\nx: [\n---\n", "Two lines"),
        ("---\ntitle: Refunds: a guide\n---\n", "Refunds: a guide"),
        ("---\ntitle: [Draft] Refunds\n---\n", "[Draft] Refunds"),
        ("---\ntitle: 1.10\n---\n", "1.10"),
        ("---\nseo:\n  title: Nested\ntitle:\n---\n# Heading", "Heading"),
        ('+++\ndate = 2020-01-01\ntitle = "From TOML"\n+++\n', "From TOML"),
        ("```sh\n# a comment\n```\n\n## The *real* `<one>` {#real}", "The real <one>"),
        ("<!--\n# Hidden\n-->\n\nSetext\n======\n", "Setext"),
        ('<h1 align="center"><img src="a.png"><br>Logo &amp; name</h1>\n', "Logo & name"),
        ("# ![](logo.png)\n\n## [Linked](a.md)", "Linked"),
        ("import A from './a'\n\n# MDX", "MDX"),
        ("A paragraph.\n\n" * 100 + "# Late", "Late"),
        ("# " + "long " * 500, ("long " * 40).strip()),
        ("No heading.", "page.v2"),
    ],
    ids=lambda value: value[:20],
)
def test_the_title_of_markdown(text, title):
    assert title_of(text, "markdown", "a/page.v2.md.gz") == title


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("<head><TITLE lang=en>\n A &lt; b <i>\n</TITLE></head><h1>Other</h1>", "A < b <i>"),
        ("<!-- <title>Old</title> --><script>'<title>x</title>'</script><title>New</title>", "New"),
        ("<title> </title><svg><title>Icon</title></svg><svg/><h2>First<a href=#>¶</a></h2>", "First"),
        ("---\ntitle: Jekyll\n---\n<h1>Other</h1>", "Jekyll"),
        ("<header>No heading</header><hr>", "page"),
    ],
)
def test_the_title_of_html(text, title):
    assert title_of(text, "html", "page.html") == title


def test_plain_text_is_named_by_its_file():
    assert title_of("# not a heading", "document", "a/notes.txt") == "notes"


def test_any_text_gives_one_short_line():
    pieces = [
        "---\n",
        "+++\n",
        "title:",
        "title =",
        " ",
        "\n",
        '"',
        "'",
        "\\ud800",
        "\\U99999999",
        "[",
        "{",
        "&a",
    ]
    pieces += [
        "*a",
        "!!int",
        "|",
        "#",
        "<title>",
        "<h1>",
        "</h1>",
        "<!--",
        "<svg>",
        "&#0;",
        "\0",
        "é",
        "\n---\n",
    ]
    choose = random.Random(0)
    for _ in range(1500):
        text = "".join(choose.choices(pieces, k=choose.randrange(8)))
        text = choose.choice([text, f"---\ntitle: {text}\n---\n", f"+++\ntitle = {text}\n+++\n"])
        title = title_of(text, choose.choice(["markdown", "html"]), "name.md")
        assert 0 < len(title.encode()) <= 800
        assert title == " ".join(title.split())
        assert "\0" not in title
