"""Finds, hashes and loads method files."""
