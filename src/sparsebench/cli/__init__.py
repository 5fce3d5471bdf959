"""The `sparsebench` command."""
