import concurrent.futures
import os

from etils import epy

import shardwright.engine.transforms  # noqa: F401 (every worker imports it)


def import_a_function():
    from os import getcwd

    return getcwd


def test_only_the_thread_that_asked_gets_lazy_imports():
    with concurrent.futures.ThreadPoolExecutor(1) as threads, epy.lazy_imports():
        import no_such_module

        elsewhere = threads.submit(import_a_function).result()
    assert type(no_such_module).__name__ == "LazyModule"
    assert elsewhere is import_a_function() is os.getcwd
