"""Put a file's texts on the input."""

import argparse
from typing import TYPE_CHECKING

from embedstream.cli.display import counted, note, say
from embedstream.cli.input_file import InputFile, add_file_arguments
from embedstream.cli.options import given_as_flags
from embedstream.errors import InputFileError
from embedstream.settings import BrokerSettings, FieldSettings, SecuritySettings, Settings

if TYPE_CHECKING:
    from embedstream.cli.connection import Connection
    from embedstream.files.rows import Row

GROUPS = (BrokerSettings, SecuritySettings, FieldSettings)
BATCH_ROWS = 2000
BATCH_BYTES = 2 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    from embedstream.cli.connection import Connection

    if not given_as_flags(arguments, settings, FieldSettings):
        note(
            "The messages get the fields text, id and metadata, whatever the file calls them. A worker that "
            "shares these field settings would look for other names: run it without them."
        )
    with InputFile(settings, arguments) as file, Connection(settings) as connection:
        sender = Sender(connection, file)
        file.while_waiting = sender.flush
        file.start_bar("Sending")
        try:
            for row in file.rows():
                sender.add(row)
            sender.flush()
        except BaseException as error:
            if isinstance(error, InputFileError):
                sender.flush()
            if sender.sent:
                note(
                    f"Stopped after sending {counted(sender.sent, 'message')}, up to line {sender.last_line}."
                )
            raise
    say(f"Sent {counted(sender.sent, 'message')} to {settings.input}.")
    file.fail_if_any_were_bad()
    return 0


class Sender:
    def __init__(self, connection: "Connection", file: InputFile) -> None:
        self.sent = self.last_line = 0
        self._connection = connection
        self._file = file
        self._rows: list[Row] = []
        self._bytes = 0

    def add(self, row: "Row") -> None:
        self._rows.append(row)
        self._bytes += len(row.data)
        if len(self._rows) >= BATCH_ROWS or self._bytes >= BATCH_BYTES:
            self.flush()

    def flush(self) -> bool:
        """Whether there was anything to send."""
        rows, self._rows, self._bytes = self._rows, [], 0
        if rows:
            refused = self._connection.run(self._connection.admin.send([(row.id, row.data) for row in rows]))
            for index, cause in refused:
                self._file.refuse(rows[index].line, cause)
            self.sent += len(rows) - len(refused)
            self.last_line = rows[-1].line
            self._file.show_progress(self.sent, self._file.position)
        return bool(rows)
