"""Embed a file with no broker: one JSON result to a line, in order."""

import argparse

from embedstream.cli.display import counted, note
from embedstream.cli.input_file import InputFile, add_file_arguments
from embedstream.errors import InputFileError
from embedstream.settings import FieldSettings, ModelSettings, Settings

GROUPS = (ModelSettings, FieldSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    from contextlib import closing

    from embedstream.cli.file_embedder import FileEmbedder

    with InputFile(settings, arguments) as file, closing(FileEmbedder(settings, file)) as embedder:
        file.while_waiting = embedder.work_briefly
        try:
            for row in file.rows():
                embedder.add(row)
        except InputFileError:
            embedder.finish()  # the rows before the fault are good
            raise
        embedder.finish()
    if embedder.truncated:
        note(
            f"Only the start of {counted(embedder.truncated, 'long text')} was embedded. "
            "--overlong chunk embeds all of each."
        )
    file.fail_if_any_were_bad()
    return 0
