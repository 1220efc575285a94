"""Runs cases under TensorFlow I/O, and adds what it gives to `original.jsonl`."""

import argparse
import json
import os
import pathlib
import subprocess
import tempfile

from tests.readers.tfio_avro import cases

RECORDED = pathlib.Path(__file__).with_name("original.jsonl")
# Which of the original's calls crash depends on what new memory holds, so zeros are tried too.
HEAPS = [{"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=255"}, {}]


def recorded():
    """Each case's outcomes: batches, "error" or "crash"."""
    return dict(map(json.loads, RECORDED.read_text().splitlines()))


def run(python, calls, heap):
    program = [python, RECORDED.with_name("run_case.py")]
    text = subprocess.check_output(
        program, input=json.dumps(calls), text=True, env=os.environ | heap
    )
    return json.loads(text)


def outcomes(python, names, heap):
    with tempfile.TemporaryDirectory() as folder:
        calls = [cases.arguments(name, pathlib.Path(folder, name.encode().hex())) for name in names]
        return zip(names, run(python, calls, heap), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has tensorflow-io")
    parser.add_argument("names", nargs="*", default=list(cases.CASES), help="by default all cases")
    options = parser.parse_args()
    names, known = options.names, recorded()
    for heap in HEAPS:
        for name, found in outcomes(options.python, names, heap):
            new = [each for each in found if each not in known.setdefault(name, [])]
            known[name] += new
            print(f"{name}: {f'new: {new}' if new else 'as recorded'}")
        names = [name for name in names if known[name] == ["crash"]]
    lines = (json.dumps([name, known[name]]) + "\n" for name in cases.CASES if name in known)
    RECORDED.write_text("".join(lines))


if __name__ == "__main__":
    main()
