import os
import subprocess
import sys

import pytest

from shardwright.util import preloading
from tests.support import samples


def test_a_fork_waits_for_the_import(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import time; time.sleep(0.2); is_whole = True")
    monkeypatch.syspath_prepend(tmp_path)
    with preloading.importing("slow_module"):
        child = os.fork()
        if not child:
            os._exit(0 if hasattr(sys.modules.get("slow_module"), "is_whole") else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_failed_import_is_raised():
    with pytest.raises(ModuleNotFoundError), preloading.importing("no_such_module"):
        pass


def test_a_build_lists_before_beam_is_loaded_and_a_rerun_never_loads_it(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a.csv": b"id,name\n1,a\n"})
    program = f"""
import sys, threading
from shardwright.builders.table import Table
importers = []
sys.addaudithook(
    lambda event, arguments: event == "import" and arguments[0].startswith("apache_beam.io")
    and importers.append(threading.current_thread().name)
)
Table(data_dir={str(tmp_path)!r}).build({str(source)!r}, progress=False)
print(importers[:1])
"""
    run = [sys.executable, "-c", program]
    assert "import apache_beam" in subprocess.check_output(run, text=True)
    assert subprocess.check_output(run, text=True) == "[]\n"
