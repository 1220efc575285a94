"""Runs the targets under atheris.

Usage: python -m tests.integration.fuzz FOLDER SECONDS [TARGET...]

FOLDER keeps each target's corpus, and the input of any crash.
"""

import pathlib
import subprocess
import sys

import atheris


def fuzz(name, folder, seconds):
    with atheris.instrument_imports(include=["shardwright"]):
        from tests.integration.fuzz.targets import TARGETS
    run, seeds = TARGETS[name]
    corpus = pathlib.Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={corpus}-"]
    atheris.Setup([name, str(corpus), *flags, "-rss_limit_mb=2500"], run)
    atheris.Fuzz()


def main(folder, seconds, *names):
    if len(names) == 1:
        return fuzz(names[0], folder, seconds)
    from tests.integration.fuzz.targets import TARGETS

    failed = False
    for name in names or TARGETS:
        command = [sys.executable, "-m", "tests.integration.fuzz", folder, seconds, name]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        ending = done.stderr.splitlines()[-1]
        print(f"{name}: {done.stdout[-2000:] if done.returncode else ''}{ending}", flush=True)
        failed |= bool(done.returncode)
    return int(failed)


sys.exit(main(*sys.argv[1:]))
