"""The jobs that users launch, and the command line that starts them.

The jobs are `build`, `convert`, `verify`, `throughput`, `statistics` and `index`. Each has a `run`
that takes ordinary arguments, returns a result and prints nothing. Only `cli` combines jobs.
"""
