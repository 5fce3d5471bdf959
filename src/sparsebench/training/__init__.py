"""The training loop, the worker, and loading of trained policies."""
