"""Databases of their own on a throwaway PostgreSQL cluster."""

import uuid
from contextlib import contextmanager

import psycopg
import pytest

from bankml import BankmlError
from bankml.store import throwaway


def require():
    try:
        throwaway.find_programs()
    except BankmlError as missing:
        pytest.skip(str(missing))


@contextmanager
def cluster():
    require()
    with throwaway.cluster() as url:
        yield url


def new_database(server):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        connection.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    return server.replace("@/postgres?", f"@/{name}?")
