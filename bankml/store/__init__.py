"""Keeps runs in SQLite or PostgreSQL. A run is text to it, with a few columns to list by."""

from bankml.store.database import Store
from bankml.store.schema import Summary

__all__ = ["Store", "Summary"]
