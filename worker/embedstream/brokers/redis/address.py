"""Settings -> the options of a redis-py connection. No error here quotes a credential."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from embedstream.errors import SettingsError
from embedstream.settings import Settings

_QUERY_OPTIONS = ("db", "username", "password")


def connection_options(settings: Settings) -> dict[str, Any]:
    # Split where `broker_address` does, so that a password may hold any character.
    credentials, _, rest = settings.broker.partition("://")[2].rpartition("@")
    query = dict(parse_qsl(rest.partition("?")[2]))
    if not query.keys() <= set(_QUERY_OPTIONS):
        raise SettingsError(
            f"--broker takes only {', '.join(_QUERY_OPTIONS)} after '?'. "
            "For TLS use rediss:// with --cacert, --cert and --key."
        )
    try:
        url = urlsplit(settings.broker_address)
        port = 6379 if url.port is None else url.port
        database = int(query.get("db") or url.path.strip("/") or 0)
    except ValueError:
        raise SettingsError("--broker must look like redis://[user:password@]host:port[/database].") from None
    # As redis-cli reads it: with no colon, it is the password alone.
    username, password = credentials.split(":", 1) if ":" in credentials else ("", credentials)
    return {
        "host": url.hostname or "localhost",
        "port": port,
        "db": database,
        "username": settings.username or unquote(username) or query.get("username"),
        "password": settings.password or unquote(password) or query.get("password"),
        **_tls_options(settings),
    }


def uses_tls(settings: Settings) -> bool:
    return settings.broker.startswith("rediss://")


def _tls_options(settings: Settings) -> dict[str, Any]:
    authorities = settings.ssl_ca_location
    certificate, key = settings.ssl_certificate_location, settings.ssl_key_location
    if not uses_tls(settings):
        if authorities or certificate or key:
            raise SettingsError("--cacert, --cert and --key are for TLS. Start --broker with rediss://.")
        return {}
    if key and not certificate:
        raise SettingsError("--key needs its certificate. Give that with --cert.")
    key_password = settings.ssl_key_password or ""  # None would make OpenSSL ask on the terminal

    # Loaded once here, since redis-py reports a bad file as a failure to connect.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        raise SettingsError(
            f"--cacert {authorities} cannot be loaded: {error.strerror}. Give a PEM file of certificates."
        ) from None
    try:
        if certificate:
            context.load_cert_chain(certificate, key, key_password)
    except OSError as error:
        raise SettingsError(
            f"--cert {certificate} and its key cannot be loaded: {error.strerror}. "
            "Give PEM files that belong together, and --ssl-key-password if the key is encrypted."
        ) from None
    return {
        "ssl_ca_certs": authorities,
        "ssl_certfile": certificate,
        "ssl_keyfile": key,
        "ssl_password": key_password,
    }
