import json

import pytest

from embedstream.errors import BadMessage
from embedstream.messages.decode import Decoder
from embedstream.messages.records import Record
from embedstream.settings import Settings


def as_bytes(value):
    return value if value is None or isinstance(value, bytes) else json.dumps(value).encode()


def record(value, key=None, headers=()):
    value, key = as_bytes(value), as_bytes(key)
    return Record("texts/0/5", key, value, headers, len(value or b""), 0)


def entry(**fields):
    pairs = [(name.encode(), v if isinstance(v, bytes) else v.encode()) for name, v in fields.items()]
    return Record("texts/1-0", None, None, pairs, sum(len(v) for _, v in pairs), 0, is_entry=True)


def decode(message, **settings):
    return Decoder(Settings(**settings)).decode(message if isinstance(message, Record) else record(message))


def fault(message, **settings):
    with pytest.raises(BadMessage) as caught:
        decode(message, **settings)
    return caught.value
