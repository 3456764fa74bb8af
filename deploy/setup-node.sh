#!/usr/bin/env bash
# Sets up one machine of a cluster, from the copy of the code in ~/deepcontrol.
set -euo pipefail
cd "$(dirname "$0")/.."

# Machines are set up at different times, with or without GPUs, yet all need the very same Ray.
grep '^ray==' constraints.txt >ray-version.txt
UV_CONSTRAINT=ray-version.txt scripts/setup.sh cluster

line='source ~/deepcontrol/deploy/env.sh'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
