"""Run configurations, records, checkpoints, sweeps and the run store. Imports no JAX."""
