"""Runs the command line in this process."""

import contextlib
import io
import json
import os
import shlex

from shardwright.pipelines import cli


def run(command, inputs, data_dir):
    """Runs a command line in this process, and returns its JSON report."""
    arguments = [*shlex.split(command), "--data-dir", os.fspath(data_dir), "--json"]
    arguments += ["--no-throughput"] * (arguments[0] == "build")
    with contextlib.chdir(inputs), contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.main(arguments)
    assert status == 0, out.getvalue()
    return json.loads(out.getvalue())
