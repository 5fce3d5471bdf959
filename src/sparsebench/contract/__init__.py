"""The interfaces and data types that methods, tasks and datasets share. Imports only `sparsebench.errors`."""
