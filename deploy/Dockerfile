# The image for rayjob.yaml. From the repository's root: docker build -f deploy/Dockerfile -t IMAGE .
FROM nvidia/cuda:13.0.0-devel-ubuntu24.04
# The system's Python only installs uv, which fetches Python 3.14 with its headers. KubeRay's health probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv wget \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /root/deepcontrol
COPY . .
RUN DEVICE=gpu UV_NO_CACHE=1 deploy/setup-node.sh
# Without this file, Ray's dashboard asks the cloud's metadata address where it is.
RUN echo 'provider: {type: local}' >/root/ray_bootstrap_config.yaml
# As in env.sh, which a pod's shell does not read.
ENV PATH=/root/deepcontrol/.venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=900 RAY_COLOR_PREFIX=0
