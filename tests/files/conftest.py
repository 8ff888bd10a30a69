import json
from dataclasses import dataclass, field

import pytest

from embedstream.files.reader import read_rows
from embedstream.files.rows import BadRow
from embedstream.files.source import Source
from embedstream.settings import FieldSettings


@dataclass
class Reading:
    messages: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    bad: dict = field(default_factory=dict)
    notes: list = field(default_factory=list)

    @property
    def texts(self):
        return [message["text"] for message in self.messages]


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Writes a file and reads it back."""
    folder = tmp_path_factory.mktemp("files")

    def read(name, content, *, file_format="auto", encoding=None, **fields):
        path = folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reading, source = Reading(), Source(str(path))
        options = {"file_format": file_format, "encoding": encoding, "note": reading.notes.append}
        try:
            for row in read_rows(source, FieldSettings(**fields), **options):
                if isinstance(row, BadRow):
                    reading.bad[row.line] = row.cause
                else:
                    reading.messages.append(json.loads(row.data))
                    reading.lines.append(row.line)
        finally:
            source.close()
        return reading

    return read
