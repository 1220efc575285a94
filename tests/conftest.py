import gc
import os
import pathlib
import runpy

import hypothesis
import pytest

from tests.support import samples

pytest.register_assert_rewrite("tests.support.source_updates")
pytest_plugins = ["tests.support.cloud.fixtures"]

OFFLINE = pathlib.Path(__file__).parent / "support/offline"
runpy.run_path(str(OFFLINE / "sitecustomize.py"))
# Nothing listens there: a test that forgets the `gcs` fixture fails, and stays on this machine.
os.environ["STORAGE_EMULATOR_HOST"] = "http://127.0.0.1:9"
os.environ.update(
    PYTHONPATH=str(OFFLINE), NO_GCE_CHECK="true", EPATH_USE_TF="0", TF_CPP_MIN_LOG_LEVEL="2"
)
# Likewise for S3. No test uses this machine's keys, or asks the metadata server for any.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="made-up",
    AWS_SECRET_ACCESS_KEY="made-up",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
)

# With Beam, TensorFlow and PyTorch loaded, a full collection takes a second.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the stamps of builds out of the user's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """60 training and 12 test images in three classes. Tests must not change it."""
    return samples.image_folder(tmp_path_factory.mktemp("pets"), train=20, test=4)


@pytest.fixture(scope="session", params=samples.LAYOUTS, ids="-".join)
def any_dataset(request, pets, tmp_path_factory):
    """`pets` in each format and compression. Tests must not change it."""
    name, compression = request.param
    folder = tmp_path_factory.mktemp("built")
    return samples.build(pets, folder, config=name, compression=compression, num_shards=3).path


@pytest.fixture(scope="session")
def shared_data():
    folder = pathlib.Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real sample files are not in ../shared/data")
    return folder
