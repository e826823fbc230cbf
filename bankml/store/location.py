"""Turns what a user calls a store into a URL, and into a name that is safe to print."""

import os
import re
from pathlib import Path

import platformdirs
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from bankml.errors import BankmlError

Location = str | os.PathLike[str] | None

# A mistyped URL must not become the name of a file, password and all.
_MEANT_AS_URL = re.compile(r"://|\w\w:[^\\]*@|password\s*=", re.IGNORECASE)
_POSTGRESQL_SCHEMES = ("postgres", "postgresql", "postgresql+psycopg")
_CONNECT_TIMEOUT_SECONDS = 10
# It does not repeat what was given: in a malformed URL there is no telling which part is the password.
_MALFORMED = (
    "a store is a path, or a URL such as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @ in the user or password written as %40"
)


def resolve_location(location: Location) -> URL:
    default = os.environ.get("BANKML_STORE") or platformdirs.user_data_path("bankml") / "runs.sqlite"
    text = os.fspath(location or default)
    if not _MEANT_AS_URL.search(text):
        return _sqlite(text)
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise BankmlError(_MALFORMED) from None
    scheme = url.drivername.lower()
    if scheme == "sqlite" and url.database and not url.host:
        return _sqlite(url.database)
    if scheme not in _POSTGRESQL_SCHEMES or text.count("@") > 1:
        raise BankmlError(_MALFORMED)
    query = {"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), "client_encoding": "utf8", **url.query}
    return url.set(drivername="postgresql+psycopg", query=query)


def public_name(url: URL) -> str:
    """Without the password, and without the query, which can hold one too."""
    if url.drivername == "sqlite":
        return str(url.database)
    return URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()


def without_secrets(message: str, url: URL) -> str:
    queried = [v for key, values in url.normalized_query.items() if "password" in key.lower() for v in values]
    for secret in filter(None, [url.password, *queried]):
        message = message.replace(str(secret), "***")
    return message


def _sqlite(path: str) -> URL:
    return URL.create("sqlite", database=str(Path(os.path.expanduser(path)).absolute()))  # noqa: PTH111
