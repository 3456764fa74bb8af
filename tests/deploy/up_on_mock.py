"""Runs `ray up cluster.yaml` against moto until the head is launched, and records what EC2 then holds."""

import json
import os
import subprocess
import time
from pathlib import Path

import boto3
import yaml
from moto.server import ThreadedMotoServer

assert os.getpid() == 1, "test_files.py runs this in namespaces, with no network."
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:5000",
    AWS_ACCESS_KEY_ID="mock",
    AWS_SECRET_ACCESS_KEY="mock",
    AWS_EC2_METADATA_DISABLED="true",
)
ThreadedMotoServer("127.0.0.1", 5000, verbose=False).start()
ec2, iam = (boto3.client(name, "us-west-2") for name in ("ec2", "iam"))
# As in an account that has used Ray before. Making these costs `ray up` two waits of 15 s.
iam.create_role(RoleName="ray-autoscaler-v1", AssumeRolePolicyDocument="{}")
iam.create_instance_profile(InstanceProfileName="ray-autoscaler-v1")
iam.add_role_to_instance_profile(InstanceProfileName="ray-autoscaler-v1", RoleName="ray-autoscaler-v1")

home, image = Path.home(), ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
(home / "cluster.yaml").write_text(Path("cluster.yaml").read_text().replace("ami-CHANGE-ME", image))
# The mock's head has a made-up address, which nothing should dial.
(home / "ssh").write_text("#!/bin/sh\ntouch ~/dialled; exit 255\n")
(home / "ssh").chmod(0o755)
os.environ["PATH"] = f"{home}:{os.environ['PATH']}"
up = subprocess.Popen(["ray", "up", home / "cluster.yaml", "--yes", "--disable-usage-stats"])
while not (home / "dialled").exists():
    assert up.poll() is None, "`ray up` ended before it reached the head."
    time.sleep(0.2)

instances = [i for reservation in ec2.describe_instances()["Reservations"] for i in reservation["Instances"]]
groups = ec2.describe_security_groups(GroupIds=[g["GroupId"] for g in instances[0]["SecurityGroups"]])
seen = {
    "image": image,
    "instances": instances,
    "disks": ec2.describe_volumes()["Volumes"],
    "rules": [rule for group in groups["SecurityGroups"] for rule in group["IpPermissions"]],
    "config": json.loads(next(home.glob("ray-bootstrap-*")).read_text()),
}
(home / "seen.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(seen, default=str))))
