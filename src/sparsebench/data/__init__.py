"""Locates, builds, reads, validates and labels datasets."""
