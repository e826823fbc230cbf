"""Measures, and returns plain records. Tables and pictures are made from them in bankml.report."""
