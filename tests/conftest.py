import os

import pytest

from deepcontrol import cluster

# Tests never join a developer's own cluster.
os.environ.pop("RAY_ADDRESS", None)
cluster.prepare_environment()


@pytest.fixture(scope="session")
def ray_cluster():
    """One private cluster for all tests, since a start costs seconds."""
    with cluster.connect():
        yield
