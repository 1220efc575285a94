"""`shardwright preflight`: will this build run on its workers?"""

import argparse

from shardwright import storage
from shardwright.runners import preflight, user_code, versions
from shardwright.runners.runner import Runner

from .find_builder import builder_for
from .report import Report


def run(options: argparse.Namespace) -> Report:
    builder = builder_for(options)
    runner = Runner(options.beam_flags)
    source = builder.source(storage.absolute(options.source))
    code = user_code.find_user_code(source)
    data_dir = storage.absolute(options.data_dir) if options.data_dir else None
    found = preflight.problems(runner, source, code, source.root, data_dir)
    notes = []
    if not data_dir:
        notes.append("No --data-dir was given, so the output was not checked.")
    if runner.needs_staging:
        notes.append("Shardwright and the builder's requirements will be staged for the workers.")
    elif not runner.is_local and len(versions.of_image(runner.image or "")) < 2:
        notes.append("The workers' versions cannot be known from here; they check them at start.")
    data = {"ok": not found, "problems": [problem.text for problem in found], "notes": notes}
    if found:
        return Report(f"Problems found: {len(found)}", data, preflight.describe(found))
    return Report(
        "\n".join(["Ready: the options, the storage and the code are sound.", *notes]), data
    )
