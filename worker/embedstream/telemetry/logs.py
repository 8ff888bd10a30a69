"""Logs on standard error: lines for a person on a terminal, JSON elsewhere."""

import json
import logging
import sys
from datetime import UTC, datetime
from urllib.parse import unquote

from embedstream.settings import Settings
from embedstream.telemetry.terminal import printable, printable_lines

# Below warnings the clients can log what messages hold; and each retry of theirs would drown our one line.
_CLIENTS = ("aiokafka", "redis")
_SHORTEST_SECRET = 4  # hiding every "a" would show the password all the more


def hide_secrets(text: str, settings: Settings) -> str:
    """The last line of defence: a library's error may quote what it was given."""
    in_url = settings.broker.partition("://")[2].rpartition("@")[0].partition(":")[2]
    for secret in (settings.password, settings.ssl_key_password, in_url, unquote(in_url)):
        if secret and len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


class _Formatter(logging.Formatter):
    """A record's `fields`, given through `extra`, become keys in JSON. Its message says the same in words."""

    def __init__(self, settings: Settings, as_json: bool) -> None:
        super().__init__()
        self._settings = settings
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = hide_secrets(record.getMessage(), self._settings)
        trace = hide_secrets(self.formatException(record.exc_info), self._settings) if record.exc_info else ""
        if not self._as_json:
            level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            line = f"{datetime.fromtimestamp(record.created):%H:%M:%S} {level}{printable(message)}"
            return f"{line}\n{printable_lines(trace)}" if trace else line
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
            **getattr(record, "fields", {}),
        }
        return json.dumps({**entry, "traceback": trace} if trace else entry, default=str)


def logs_are_json(settings: Settings) -> bool:
    return not sys.stderr.isatty() if settings.log_format == "auto" else settings.log_format == "json"


class _StandardError(logging.StreamHandler):  # type: ignore[type-arg]
    """Looks the stream up for each line, since a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)

    def flush(self) -> None:
        self.stream = sys.stderr
        super().flush()


def set_up_logs(settings: Settings) -> None:
    handler = _StandardError()
    handler.setFormatter(_Formatter(settings, logs_are_json(settings)))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    root = logging.getLogger()
    root.handlers = [other for other in root.handlers if not isinstance(other, _StandardError)] + [handler]
    root.setLevel(max(level, logging.WARNING))
    logging.getLogger("embedstream").setLevel(level)
    for client in _CLIENTS:
        logging.getLogger(client).setLevel(logging.WARNING if level == logging.DEBUG else logging.CRITICAL)
    logging.captureWarnings(True)
