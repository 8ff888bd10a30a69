import os
import random
import unicodedata

from embedstream.files.folder import walk
from embedstream.files.left_out import LeftOutReport, Skip


def make(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("Words.")


def walked(root):
    entries = list(walk(os.path.realpath(root)))
    assert len({entry.path for entry in entries}) == len(entries)
    return {entry.path: entry.skip for entry in entries}


def test_each_entry_is_a_document_or_has_a_reason(tmp_path):
    root = tmp_path / "docs"
    documents = ["a.md", "b.TXT", "deep/er/c.html", "d.md.gz", "folder.md/e.rst"]
    make(root, *documents, "a.md.gz", "logo.png", "id_rsa", ".env", ".git/x.md", "deep/.draft.md")
    make(root, "node_modules/x/README.md", "env/pyvenv.cfg", "env/a.txt", "../docs-old/secret.md")
    make(root, os.fsdecode(b"caf\xe9.md"), os.fsdecode(b"\xff/a.md"))
    os.mkfifo(root / "pipe.md")
    links = {"same.md": "a.md", "env.md": ".env", "git.md": ".git/x.md", "out.md": "../docs-old/secret.md"}
    links |= {"up": "..", "deep/back": "..", "latest": "deep", "self.md": "self.md", "dead.md": "gone.md"}
    for name, target in (links | {"piped.md": "pipe.md"}).items():
        (root / name).symlink_to(target)
    expected = {
        None: [*documents, "same.md"],
        Skip.OTHER_TYPE: ["logo.png", "id_rsa"],
        Skip.HIDDEN: [".env", ".git", "deep/.draft.md", "env.md", "git.md"],
        Skip.INSTALLED: ["node_modules", "env"],
        Skip.SPECIAL: ["pipe.md", "piped.md"],
        Skip.OUTSIDE: ["out.md", "up"],
        Skip.BROKEN_LINK: ["self.md", "dead.md"],
        Skip.DUPLICATE: ["a.md.gz", "deep/back", "latest"],
        Skip.NAME: ["caf\\xe9.md", "\\xff"],
    }
    assert walked(root) == {path: reason for reason, paths in expected.items() for path in paths}


def test_paths_are_composed_unless_two_files_would_then_share_one(tmp_path):
    spellings = ["\u00c5", "A\u030a", "\u212b", "\u1ec7", "e\u0323\u0302", "e\u0302\u0323"]
    choose = random.Random(0)
    for number in range(30):
        make(root := tmp_path / str(number), *(f"e\u0301/{each}.md" for each in choose.sample(spellings, 3)))
        names = os.listdir(root / "e\u0301")
        paths = walked(root).keys()
        assert len(paths) == len(names)
        assert paths >= {unicodedata.normalize("NFC", f"é/{name}") for name in names}


def test_the_report_stays_short():
    report = LeftOutReport()
    for number in range(5000):
        report.add(f"{number}.png", Skip.OTHER_TYPE)
    report.add("a.md", Skip.UNREADABLE, "Permission denied")
    assert report.failures == 1
    assert report.lines() == [
        "Left out:",
        "  5,000 not text, Markdown or HTML, going by the suffix: 0.png, 1.png, 2.png, ...",
        "  1 cannot be read: a.md (Permission denied)",
    ]
