"""Runs every page of the manual in the folder `SHARDWRIGHT_MANUAL`. __main__.py starts this."""

import importlib.util
import os
import pathlib

import pytest

from tests.support import page_inputs, pages

MANUAL = pathlib.Path(os.environ["SHARDWRIGHT_MANUAL"])
PAGES = [
    path.relative_to(MANUAL).as_posix()
    for path in sorted(MANUAL.rglob("*"))
    if path.suffix in (".md", ".ipynb") and pages.blocks_of(path)
]


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, pets, tmp_path, request):
    if page == "docs/throughput.md":
        pytest.skip("its only block calls other libraries, which `make test-peers` covers")
    if page in page_inputs.NEED_DALI and not importlib.util.find_spec("nvidia"):
        pytest.skip("DALI runs on Linux only")
    variables = {}
    if page == "docs/tutorials/speech.md":
        request.getfixturevalue("gcs")
        variables = page_inputs.dataflow_variables(request.getfixturevalue("dataflow"))
    if not page.startswith("docs/tutorials/"):  # A tutorial makes its own inputs.
        page_inputs.write(page, tmp_path, pets)
    pages.run_page(MANUAL / page, tmp_path, variables)
