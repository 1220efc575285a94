import pytest

from shardwright.pipelines.cli import main


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        assert main(list(map(str, words))) == status
        return capsys.readouterr()

    return call
