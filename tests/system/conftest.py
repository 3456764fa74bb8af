import pytest


@pytest.fixture
def s3_bucket(monkeypatch, tmp_path):
    """A folder's address on an S3-compatible server on loopback."""
    from moto.server import ThreadedMotoServer
    from pyarrow.fs import FileSystem

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
    store, bucket = FileSystem.from_uri(f"s3://runs?{options}&allow_bucket_creation=true")
    store.create_dir(bucket)
    yield f"s3://runs/{tmp_path.name}?{options}"
    server.stop()
