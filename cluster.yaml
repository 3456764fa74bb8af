# DeepControl on AWS. Set ImageId, then from this folder: ray up cluster.yaml --disable-usage-stats
# docs/cluster.md has the rest.
cluster_name: deepcontrol
auth_mode: token
max_workers: 3
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: true  # `ray down` stops the machines and keeps their disks, which hold the runs

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # runs each job's driver, and keeps its run folder
    resources: {CPU: 0}  # no rollout or learner here
    node_config:
      InstanceType: r6i.2xlarge
      # The Deep Learning Base GPU AMI (Ubuntu 24.04) of your region:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-CHANGE-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}
  gpu:  # started when a job needs them, and stopped when idle
    min_workers: 0
    max_workers: 2
    resources: {}  # Ray fills in the cores and GPUs
    node_config:
      InstanceType: g6e.12xlarge  # 4 L40S. The paper's configs are for 8 GPUs, as in a p5.48xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  retrieval:  # for deploy/retrieval.yaml; set both counts to 1 to have it
    min_workers: 0
    max_workers: 0
    resources: {}
    labels: {deepcontrol/role: retrieval}
    node_config:
      InstanceType: g6e.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

# One by one, because Ray reads every file under a mount, and this folder may hold runs and data.
file_mounts:
  ~/deepcontrol/actors: actors
  ~/deepcontrol/controller: controller
  ~/deepcontrol/deepcontrol: deepcontrol
  ~/deepcontrol/deepcontrol_core: deepcontrol_core
  ~/deepcontrol/deepcontrol_models: deepcontrol_models
  ~/deepcontrol/learner: learner
  ~/deepcontrol/retrieval_service: retrieval_service
  ~/deepcontrol/configs: configs
  ~/deepcontrol/deploy: deploy
  ~/deepcontrol/scripts: scripts
  ~/deepcontrol/pyproject.toml: pyproject.toml
  ~/deepcontrol/constraints.txt: constraints.txt
  ~/deepcontrol/README.md: README.md
  ~/deepcontrol/.python-version: .python-version
rsync_exclude: [__pycache__]

setup_commands:
  - sudo apt-get -qq update; sudo apt-get -qq -o DPkg::Lock::Timeout=600 install python3-venv
  - ~/deepcontrol/deploy/setup-node.sh
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
