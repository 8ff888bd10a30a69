"""The reasons why `send FOLDER` leaves a file out, and a report that stays short for any number of files."""

from collections import Counter
from enum import Enum

from embedstream.errors import InputFileError

_EXAMPLES = 3


class Skip(Enum):
    OTHER_TYPE = "not text, Markdown or HTML, going by the suffix"
    HIDDEN = "hidden"
    INSTALLED = "installed packages or caches"
    EMPTY = "empty"
    SPECIAL = "pipes, sockets or devices"
    OUTSIDE = "links that leave the folder"
    BROKEN_LINK = "links that are broken or loop"
    DUPLICATE = "links to folders within the folder, or gzipped copies of its files"
    UNREADABLE = "cannot be read"
    BINARY = "binary, despite the suffix"
    ENCODING = "not valid Unicode (if they are not UTF-8, give --encoding, such as cp1252)"
    NAME = "names that are not valid UTF-8 (rename them)"
    TOO_LARGE = "too large for one message (split them)"


# These reasons mean that a document which the user expects in the index is missing or outdated.
FAILURES = (Skip.UNREADABLE, Skip.BINARY, Skip.ENCODING, Skip.NAME, Skip.TOO_LARGE)


class UnusableFile(InputFileError):
    def __init__(self, reason: Skip, message: str, detail: str = "") -> None:
        """`message` is the error for a single file. A folder's report shows only `reason` and `detail`."""
        super().__init__(message)
        self.reason, self.detail = reason, detail


class LeftOutReport:
    def __init__(self) -> None:
        self._counts = Counter[Skip]()
        self._examples: dict[Skip, list[str]] = {reason: [] for reason in Skip}

    @property
    def failures(self) -> int:
        return sum(self._counts[reason] for reason in FAILURES)

    def add(self, path: str, reason: Skip, detail: str = "") -> None:
        self._counts[reason] += 1
        if len(examples := self._examples[reason]) < _EXAMPLES:
            examples.append(f"{path} ({detail})" if detail else path)

    def lines(self) -> list[str]:
        """Returns one line for each reason, with a count and a few examples. A folder counts as one."""
        lines = [
            f"  {count:,} {reason.value}: {', '.join(examples)}{', ...' * (count > len(examples))}"
            for reason, examples in self._examples.items()
            if (count := self._counts[reason])
        ]
        return ["Left out:", *lines] if lines else []
