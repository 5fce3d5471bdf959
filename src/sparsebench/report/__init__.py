"""Tables, statistics and verdicts, computed from records only. Imports neither JAX nor a simulator."""
