"""Runs every case under TensorFlow I/O, and rewrites `original.jsonl` with what it gives.

python -m tests.columnar.record_original PYTHON_WITH_TENSORFLOW_IO
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

from tests.columnar import cases

RECORDED = pathlib.Path(__file__).with_name("original.jsonl")


def results(python, calls):
    program = [python, RECORDED.with_name("run_case.py")]
    # The original crashes less when new memory holds zeros.
    zeroed = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=255"}
    return json.loads(subprocess.check_output(program, input=json.dumps(calls).encode(), env=zeroed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        calls = [
            cases.arguments(name, pathlib.Path(folder, name.encode().hex())) for name in cases.CASES
        ]
        pairs = zip(cases.CASES, results(sys.argv[1], calls), strict=True)
        RECORDED.write_text("".join(json.dumps(pair, sort_keys=True) + "\n" for pair in pairs))
