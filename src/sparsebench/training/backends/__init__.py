"""Runs a method written in JAX or torch behind one interface."""
