"""Makes a blocking redis-py client from a user's URL, for the Redis store and for the vector cache."""

import re
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from embedstream.config.urls import split_url
from embedstream.errors import SettingsError

# A user may give us the same Redis URL as their own application, with these options in it. We drop them,
# because they change the form of replies or the encoding of ids, and we depend on redis-py's defaults for
# RESP2.
_IGNORED_OPTIONS = ("decode_responses", "encoding", "encoding_errors", "legacy_responses", "protocol")


def client_for(given: str, flag: str, connect_seconds: float, reply_seconds: float) -> redis.Redis:
    """Returns a client that has not connected yet, and that never retries. `flag` is for error messages."""
    url = split_url(given)
    login = {"username": unquote(url.username) or None, "password": unquote(url.password) or None}
    timeouts = {"socket_timeout": reply_seconds, "socket_connect_timeout": connect_seconds}
    query = "&".join(f"{name}={value}" for name, value in url.options if name not in _IGNORED_OPTIONS)
    try:
        # The URL's path must be empty or a database number. Given a path such as /vectors, redis-py would
        # silently use database 0.
        if not re.fullmatch(r"/?[0-9]*/?\s*", urlsplit(url.address, allow_fragments=False).path):
            raise ValueError
        client = redis.Redis.from_url(
            f"{url.address}?{query}", protocol=2, retry=Retry(NoBackoff(), 0), **login, **timeouts
        )
        client.connection_pool.make_connection()
    except (ValueError, TypeError, redis.RedisError):
        raise SettingsError(
            f"{flag} must look like redis://[user:password@]host:port[/database], where the database is "
            "a number. After '?', it takes only redis-py's options."
        ) from None
    return client
