# DeepControl on your own Linux machines. Set the addresses and the login, then from the repository's root:
#   ray up deploy/own-machines.yaml --disable-usage-stats
# Each machine needs sshd, rsync and any python3 with venv. Set-up brings Python 3.14. docs/cluster.md has the rest.
cluster_name: deepcontrol
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  # Copied to the head, which logs in to the workers with it: use a key made for this cluster.
  ssh_private_key: ~/.ssh/deepcontrol

# One by one, because Ray reads every file under a mount, and the repository may hold runs and data.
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
  - ~/deepcontrol/deploy/setup-node.sh

head_start_ray_commands:
  - ray stop
  # With Ray's default autoscaler, machines from a list never join.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # `ray down` stops only the head. A worker's Ray ends about two minutes later, all but its log monitor.
  - >-
    setsid --fork sh -c 'tail --pid=$0 -f /dev/null; kill $1'
    $(pgrep -nx raylet) $(pgrep -nf 'ray/_private/log_monitor[.]py') </dev/null >/dev/null 2>&1; sleep 1
