"""Schedules runs on local worker processes or on Slurm."""
