"""Logs to standard error, by default as plain lines on a terminal and as JSON elsewhere."""

import json
import logging
import sys
from collections.abc import Iterable
from datetime import UTC, datetime

from embedstream.config.settings import LogSettings
from embedstream.telemetry.streams import ROLE, STREAM
from embedstream.terminal import printable, printable_lines

# These libraries log a line for each retry, which would bury our own lines, so we silence them unless
# --log-level is debug. Even with --log-level debug, we show only their warnings and errors, because their
# info and debug lines can include the contents of messages.
_CLIENTS = ("aiokafka", "redis")
# Secrets shorter than this are not hidden. If the password were "a", replacing every "a" in a line with ***
# would show the reader what the password is.
_MIN_SECRET_LENGTH = 4


def hide_secrets(text: str, secrets: Iterable[str | None]) -> str:
    """Replaces each secret with ***. This is a last defence, in case a library's error quotes a secret."""
    for secret in secrets:
        if secret and len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return text


class _Formatter(logging.Formatter):
    """In JSON, a record's `fields` (passed through `extra`) become keys. Text logs show only the message."""

    def __init__(self, secrets: list[str | None], as_json: bool, process: int | None) -> None:
        super().__init__()
        self._secrets = secrets
        self._as_json = as_json
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        message = hide_secrets(record.getMessage(), self._secrets)
        trace = hide_secrets(self.formatException(record.exc_info), self._secrets) if record.exc_info else ""
        role, stream = ROLE.get(), STREAM.get()
        if not self._as_json:
            message = f"[{speaker}] {message}" if (speaker := f"{role} {stream}".strip()) else message
            message = f"[process {self._process}] {message}" if self._process else message
            level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            line = f"{datetime.fromtimestamp(record.created):%H:%M:%S} {level}{printable(message)}"
            return f"{line}\n{printable_lines(trace)}" if trace else line
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
            **({"process": self._process} if self._process else {}),
            **({"role": role} if role else {}),
            **({"stream": stream} if stream else {}),
            **getattr(record, "fields", {}),
        }
        return json.dumps({**entry, "traceback": trace} if trace else entry, default=str)


class _StandardError(logging.StreamHandler):  # type: ignore[type-arg]
    """Looks up sys.stderr for each log line, since a progress bar replaces sys.stderr while it is shown."""

    stream = property(lambda _: sys.stderr, lambda _, stream: None)


def set_up_logs(settings: LogSettings, secrets: list[str | None], process: int | None = None) -> None:
    """`process` is this process's number, if it is a child of `run --processes`."""
    as_json = not sys.stderr.isatty() if settings.log_format == "auto" else settings.log_format == "json"
    handler = _StandardError()
    handler.setFormatter(_Formatter(secrets, as_json, process))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    root = logging.getLogger()
    root.handlers = [other for other in root.handlers if not isinstance(other, _StandardError)] + [handler]
    root.setLevel(max(level, logging.WARNING))
    logging.getLogger("embedstream").setLevel(level)
    for client in _CLIENTS:
        logging.getLogger(client).setLevel(logging.WARNING if level == logging.DEBUG else logging.CRITICAL)
    logging.captureWarnings(True)
