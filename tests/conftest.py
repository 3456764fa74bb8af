import os

import pytest

from deepcontrol.cluster import connection

# Tests never join a developer's own cluster.
os.environ.pop("RAY_ADDRESS", None)
connection.prepare_environment()
# The models are tiny, so more threads would only wait on each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def ray_cluster():
    """One private cluster for all tests, since a start costs seconds."""
    with connection.connect():
        yield


@pytest.fixture(scope="session")
def smoke_run(ray_cluster, tmp_path_factory):
    """A finished run of configs/smoke.yaml. Tests only read it."""
    from deepcontrol.shipped import find_config
    from deepcontrol.training.run import train
    from deepcontrol_core.config import load_settings

    return train(load_settings(find_config("smoke")), tmp_path_factory.mktemp("smoke"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama with tied embeddings."""
    from tests.support import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))
