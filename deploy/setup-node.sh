#!/usr/bin/env bash
# Sets up one machine of a cluster, from the copy of the code in ~/deepcontrol.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh cluster

line='source ~/deepcontrol/deploy/env.sh'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
