"""Components that papers cite but do not contribute: networks, distributions, samplers, optimiser and policy steps."""
