"""Runs each job that writes: it plans, compares, locks, starts the workers and reports."""
