"""The shipped cluster files. deploy/trial.sh runs own-machines.yaml for real."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from deepcontrol.cluster.layout import place
from deepcontrol.cluster.machines import Machine, spare_machines
from deepcontrol.shipped import find_config
from deepcontrol_core.config import load_settings
from tests.support import make_retriever

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
RECIPE = {".python-version", "pyproject.toml", "constraints.txt", "README.md"}
INSTALL = {*PACKAGES, *RECIPE, "configs", "deploy", "scripts"}


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/own-machines.yaml"])
def test_a_cluster_file_passes_rays_schema_and_is_closed(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(config := prepare_config(read(name)))
    assert config["auth_mode"] == "token"
    assert {"--dashboard-host=127.0.0.1", "--disable-usage-stats"} <= set(
        config["head_start_ray_commands"][-1].split()
    )
    assert config["file_mounts"] == {f"~/deepcontrol/{path}": path for path in INSTALL}
    for side in "head", "worker":
        assert config[f"{side}_setup_commands"][-1] == "~/deepcontrol/deploy/setup-node.sh"


def test_the_ray_job_matches_its_image():
    claim, job = yaml.safe_load_all((ROOT / "deploy/rayjob.yaml").read_text())
    spec = job["spec"]["rayClusterSpec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    *_, config, _, out = shlex.split(job["spec"]["entrypoint"])
    load_settings(find_config(config))
    head = spec["headGroupSpec"]["template"]["spec"]
    assert Path(out).is_relative_to(head["containers"][0]["volumeMounts"][0]["mountPath"])
    assert head["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    lines = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    assert {line[1:] for line in lines if line.startswith("!")} == INSTALL


def test_a_job_uploads_code_and_nothing_else(tmp_path):
    from ray._private.runtime_env.packaging import create_package

    work = tmp_path / "work"
    for folder in [*PACKAGES, "configs"]:
        shutil.copytree(ROOT / folder, work / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (work / "my_reward.py").touch()
    code = {str(file.relative_to(work)) for file in work.rglob("*") if file.is_file()}
    shutil.copy(ROOT / ".rayignore", work)
    for name in (
        "runs/a/config.yaml",
        "data/wiki",
        "out/model/model.safetensors",
        "q.jsonl",
        "key.pem",
        ".env",
    ):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).touch()
    create_package(str(work), tmp_path / "upload.zip", include_gitignore=True)
    with zipfile.ZipFile(tmp_path / "upload.zip") as upload:
        assert {name for name in upload.namelist() if not name.endswith("/")} == code


def test_the_serve_config_builds_a_service_that_answers(ray_cluster, tmp_path):
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    from retrieval_service import serve_entry
    from retrieval_service.client import connect
    from retrieval_service.server.deployment import remove

    (config,) = ServeDeploySchema.model_validate(read("deploy/retrieval.yaml")).applications
    assert config.import_path == f"{serve_entry.__name__}:build"
    make_retriever(tmp_path)
    arguments = serve_entry.Arguments(**config.args | {"index": tmp_path / "index", "machines": {}})
    serve.start(proxy_location="Disabled")
    try:
        serve.run(serve_entry.build(arguments), name="declared", route_prefix=None)
        assert asyncio.run(connect("declared").search("icy bodies", 1))[0].title == "Comets"
    finally:
        remove("declared")


def test_ray_up_launches_the_right_head_on_an_ec2_mock(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    if not all(map(shutil.which, ["unshare", "ip"])) or subprocess.run([*isolated, "ip", "link"]).returncode:
        pytest.skip("`ray up` is only run with no network, which needs Linux namespaces")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    script = Path(__file__).with_name("up_on_mock.py")
    subprocess.run([*isolated, sys.executable, script], cwd=ROOT, env=variables, check=True, timeout=300)

    seen = yaml.safe_load((tmp_path / "seen.yaml").read_text())
    (head,) = seen["instances"]
    assert (head["InstanceType"], head["ImageId"]) == ("r6i.2xlarge", seen["image"])
    assert {"Key": "ray-user-node-type", "Value": "head"} in head["Tags"]
    assert [(disk["Size"], disk["Encrypted"]) for disk in seen["disks"]] == [(500, True)]
    assert [rule["FromPort"] for rule in seen["rules"] if rule["IpRanges"]] == [22]
    # The head gets this config, with the resources that Ray filled in; jobs size themselves by it.
    running = [Machine(seen["config"]["available_node_types"]["head"]["resources"]["CPU"], kind="head")]
    layout = place(load_settings(), running + spare_machines(seen["config"], running))
    assert (layout.settings.device, layout.workers, layout.ranks) == ("cuda", 4, 4)
