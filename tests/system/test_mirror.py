"""On one machine. deploy/trial.sh copies between hosts that share no folder."""

import os

import pytest
import ray

from deepcontrol.cluster.mirror import CHUNK_BYTES, Mirror
from deepcontrol_core.errors import UserError


@pytest.fixture
def model(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    (folder / "weights").write_bytes(b"old")
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_a_copy_is_whole_and_is_made_once(model, tmp_path):
    (tmp_path / "blob").write_bytes(os.urandom(CHUNK_BYTES + 7))
    (model / "linked").symlink_to(tmp_path / "blob")  # as in the hub's cache
    (model / "empty").touch()
    (model / "original").mkdir()
    copy = Mirror(str(model)).copy()
    assert contents(copy) == contents(model) and not (copy / "original").exists()
    written = (copy / "linked").stat().st_mtime_ns
    assert (Mirror(str(model)).copy() / "linked").stat().st_mtime_ns == written


def test_new_weights_are_copied_again_and_only_unused_copies_go(model):
    in_use = Mirror(str(model)).copy()
    for left_over in ("of-an-ended-job", ".of-a-killed-job.partial"):
        (in_use.parent / left_over).mkdir()
    (model / "weights").write_bytes(b"new")
    os.utime(model / "weights", (1, 1))
    newer = Mirror(str(model)).copy()
    assert (contents(in_use), contents(newer)) == ({"weights": b"old"}, {"weights": b"new"})
    assert {path for path in newer.parent.iterdir() if path.is_dir()} == {in_use, newer}


def test_a_folder_at_the_same_path_is_used_only_if_it_is_the_same(model, monkeypatch):
    mirror = Mirror(str(model))
    monkeypatch.setattr(ray.runtime_context.RuntimeContext, "get_node_id", lambda _: "another machine")
    assert mirror.here() == str(model)
    assert Mirror("owner/name").here() == "owner/name"
    monkeypatch.setattr(mirror, "_original", lambda: {"weights": (3, 1)})
    assert mirror.here() == str(mirror.copy()) != str(model)


def test_a_model_that_has_gone_is_named(model):
    mirror = Mirror(str(model))
    (model / "weights").unlink()
    with pytest.raises(UserError, match="has changed"):
        mirror.copy()
