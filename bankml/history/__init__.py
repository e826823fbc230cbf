"""Runs over time: storing them, comparing them, and measuring grids of them."""
