"""`embedstream send`"""

import argparse
import contextlib
import os
from dataclasses import replace

from embedstream.brokers.session import AdminSession
from embedstream.cli.input_file import InputFile
from embedstream.cli.sender import Sender
from embedstream.config.options import only_flags_or_defaults, read_settings
from embedstream.config.parts import FileSettings, InputSettings, broker_parts
from embedstream.config.settings import (
    FieldSettings,
    MessageSettings,
    ModelSettings,
    RegistrySettings,
    Settings,
)
from embedstream.errors import BadMessage, BrokerError, InputFileError, SettingsError
from embedstream.messages.debezium import is_change_event
from embedstream.messages.framing import frame_of
from embedstream.terminal import counted, say, say_on_stderr

# How many of the input's newest records we read to learn their format. The last record is not enough, because
# Debezium follows each delete with a tombstone, which has no value to inspect.
_LOOK_BACK = 4


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    if not only_flags_or_defaults(arguments, settings, FieldSettings):
        say_on_stderr(
            "The messages get the fields text, id and metadata, whatever the file calls them. Your variables "
            "or --config name other fields, which a worker would not find. So run the worker without these "
            "field settings."
        )
    # The environment or the --config file may turn on document tracking for the worker. We read that setting
    # because this command may create the input, and with tracking, the input's messages must never expire.
    # A folder's documents are meant to be tracked, and are often sent before `up` first starts.
    worker = read_settings(arguments, os.environ, [ModelSettings, MessageSettings])
    is_folder = arguments.file != "-" and os.path.isdir(arguments.file)
    settings = replace(settings, track_documents=is_folder or worker.track_documents)
    if is_folder:
        _send_folder(settings, arguments)
    elif arguments.prune or arguments.id_prefix is not None:
        flag = "--prune" if arguments.prune else "--id-prefix"
        problem = (
            "is not one" if arguments.file == "-" or os.path.exists(arguments.file) else "does not exist"
        )
        raise InputFileError(f"{flag} needs a folder, and {arguments.file} {problem}. Nothing was sent.")
    else:
        _send_file(settings, arguments)
    return 0


def _send_folder(settings: Settings, arguments: argparse.Namespace) -> None:
    from embedstream.cli.send_folder import FolderSend  # Sending a single file needs none of its imports.

    folder = FolderSend(settings, arguments)
    with AdminSession(*broker_parts(settings)) as session:
        _refuse_incompatible_input(session, arguments)
        folder.run(session)


def _send_file(settings: Settings, arguments: argparse.Namespace) -> None:
    fields, parts = settings.part(FileSettings), broker_parts(settings)
    with InputFile(fields, arguments) as file, AdminSession(*parts) as session:
        _refuse_incompatible_input(session, arguments)
        sender = Sender(session, lambda row, cause: file.report_bad_row(row.line, cause), file.show_progress)
        file.text.while_waiting = sender.flush
        file.start_bar("Sending")
        try:
            for row in file.rows():
                sender.add(row)
            sender.flush()
        except BaseException as error:
            if isinstance(error, InputFileError):
                sender.flush()
            if sender.sent:
                sent = counted(sender.sent, "message")
                say_on_stderr(f"Stopped after sending {sent}, up to {file.text.unit} {sender.last_line}.")
            raise
    say(f"Sent {counted(sender.sent, 'message')} to {settings.input}. {file.describe_deletes()}".rstrip())
    file.raise_if_bad_rows()


def _refuse_incompatible_input(session: AdminSession, arguments: argparse.Namespace) -> None:
    """Raises if the input holds Debezium events or messages with schemas.

    `send` writes plain JSON objects. A worker that expects change events would dead-letter each of them, and
    the topic's other consumers might crash.
    """
    name, reading = session.stream.input, InputSettings(input_format="debezium")
    fix = "`send` writes plain JSON objects. Change the database table instead, or give another --input."
    shared = read_settings(arguments, os.environ, [MessageSettings, RegistrySettings])
    if shared.input_format == "debezium":
        raise SettingsError(f"input-format is debezium in the variables or --config, and {fix}")
    with contextlib.suppress(BrokerError):  # The user may have permission to write but not to read.
        for record in (record for records in session.read(name, last=_LOOK_BACK) for record in records):
            with contextlib.suppress(BadMessage):
                _, value, _ = record.payload(reading)
                if shared.schema_registry and frame_of(record, value, "value"):
                    raise SettingsError(
                        f"{name} holds messages with schemas, such as {record.source}, and send writes plain "
                        "maps, which its other consumers may fail on. Give another --input."
                    )
                if is_change_event(value):
                    raise SettingsError(
                        f"{name} holds Debezium's change events, such as {record.source}, and {fix}"
                    )
