#!/usr/bin/env bash
# Rehearses own-machines.yaml on one Linux computer: sudo deploy/trial.sh [COMMAND...]
#
# Three hosts, made of namespaces, share no folder and have no route out. This runs `ray up`, `serve deploy`,
# a job that loses a host, `evaluate` and `serve` on its model, and `ray down`. A COMMAND, such as bash, runs in
# place of the jobs.
# It needs `make setup`, and Debian's openssh-server, rsync, iproute2 and curl. It takes about six minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
VENV=$(realpath "${VENV:-.venv}")
export VENV PATH=$VENV/bin:$PATH:/usr/sbin
HEAD=1 LEARNER=2 ROLLOUT=3  # host N is 192.0.2.(9 + N), as in own-machines.yaml

say() { printf '[%3d s] %s\n' "$SECONDS" "$*"; }
fail() { say "FAILED: $*" >&2; exit 1; }
address() { echo "192.0.2.$((9 + $1))"; }
on() { nsenter --target "${init[$1]}" --net --pid --mount "${@:2}"; }
accounts() { echo "root:*:0:0:root:$1:/bin/bash"; grep -v '^root:' /etc/passwd; }
api() { curl -sf -H "Authorization: Bearer $(cat ~/.ray/auth_token)" "http://127.0.0.1:8265/api/$1"; }
field() { python -c "import json, sys; answer = json.load(sys.stdin); print($1)"; }

await() {  # SECONDS DESCRIPTION TEST...
  local deadline=$((SECONDS + $1))
  until "${@:3}" 2>/dev/null; do
    ((SECONDS < deadline)) || fail "still not true after $1 s: $2"
    sleep 2
  done
  say "$2"
}

boot() {  # the first process of host $1
  hostname "host$1"
  mount --bind "$work/host$1" /tmp
  mount --bind "$work/passwd" /etc/passwd
  mount --bind "$work/hosts" /etc/hosts
  mount -t tmpfs none /dev/shm
  mount -t tmpfs none /run
  mkdir /run/sshd
  cp "$work"/home/.ssh/deepcontrol.pub /run/authorized_keys
  mount -t tmpfs none "$work"  # hides the other hosts' files
  ssh-keygen -q -t ed25519 -N '' -f /run/host_key
  "$(command -v sshd)" -D -f /dev/null -h /run/host_key -o AuthorizedKeysFile=/run/authorized_keys \
    -o StrictModes=no -o PasswordAuthentication=no &
  wait
}

make_host() {  # NUMBER [ROLE]
  local home=$work/host$1/home
  mkdir -p "$home/deepcontrol" && chmod 1777 "$work/host$1"
  ln -s "$VENV" "$home/deepcontrol/.venv"
  echo 'export PYTHONPATH=~/deepcontrol HF_HUB_OFFLINE=1' >"$home/.bashrc"
  [ -z "${2:-}" ] || echo "export RAY_OVERRIDE_LABELS='{\"deepcontrol/role\": \"$2\"}'" >>"$home/.bashrc"
  unshare --net --pid --mount --uts --fork --mount-proc bash -c "set -e; $(declare -f boot); boot $1" \
    >"$work/host$1.log" 2>&1 &
  disown
  until init[$1]=$(pgrep -P $!); do sleep 0.1; done
  ip link add "port$1" type veth peer name eth0 netns "${init[$1]}"
  ip link set "port$1" master lan up
  on "$1" sh -c "ip link set lo up; ip address add $(address "$1")/24 dev eth0; ip link set eth0 up"
}

make_hosts() {
  ip link set lo up
  ip link add lan type bridge && ip address add 192.0.2.1/24 dev lan && ip link set lan up
  mkdir -p ~/.ssh "$TMPDIR" "$work/scripts"
  ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/deepcontrol
  # ssh and sshd take the home folder from here, not from $HOME.
  accounts /tmp/home >"$work/passwd"
  accounts "$HOME" >"$work/own-passwd" && mount --bind "$work/own-passwd" /etc/passwd
  { echo '127.0.0.1 localhost'; for n in 1 2 3; do echo "$(address $n) host$n"; done; } >"$work/hosts"
  python -c "
from pathlib import Path
from deepcontrol.training.inputs import prepare_inputs
from deepcontrol_core.config import load_settings
prepare_inputs(load_settings(Path('configs/smoke.yaml')), Path('$work/inputs'))"
  make_host $HEAD retrieval
  make_host $LEARNER
  make_host $ROLLOUT rollout
  cp -r "$work/inputs/tiny-model" "$work/host$HEAD/home/model"
  cp "$work/inputs/world/test.jsonl" "$work/host$HEAD/home"
  mkdir "$work/host$HEAD/home/indexes" && cp -r "$work/inputs/index" "$work/host$HEAD/home/indexes/main"
  # Nothing can be downloaded, so the hosts use this computer's environment in place of scripts/setup.sh.
  ln -s "$(type -P true)" "$work/scripts/setup.sh"
  sed "s|ssh_user: .*|ssh_user: root|; s|scripts: scripts|scripts: $work/scripts|" deploy/own-machines.yaml >"$CONFIG"
}

joined() { [ "$(api v0/nodes | field 'sum(n["state"] == "ALIVE" for n in answer["data"]["result"]["result"])')" = 3 ]; }
serving() { [ "$(api serve/applications/ | field 'answer["applications"]["retrieval"]["status"]')" = RUNNING ]; }
status() { api "jobs/$1" | field 'answer["status"]'; }
ended() { [[ $(status "$1") =~ SUCCEEDED|FAILED|STOPPED ]]; }
stepped() { [ -s "$work/host$HEAD/home/runs/trial/metrics.jsonl" ] || ended train; }
runs() { on "$1" pgrep -f "^ray::$2" >/dev/null; }
leftovers() { on "$1" ps -N --pid 1 -C sshd,sshd-session,ps -o args=; }
idle() { [ -z "$(leftovers "$1")" ]; }

bring_up() {
  timeout 120 ray up "$CONFIG" --yes --disable-usage-stats >"$work/up.log" 2>&1 </dev/null || fail "ray up: see up.log"
  say "ray up has returned"
  setsid ray dashboard "$CONFIG" >"$work/dashboard.log" 2>&1 </dev/null &
  tunnel=$!
  await 240 "both workers have joined" joined
  [ "$(curl -s -o /dev/null -w '%{http_code}' http://127.0.0.1:8265/api/jobs/)" = 401 ] || fail "no token is needed"
  ! curl -s -m 5 -o /dev/null "http://$(address $HEAD):8265" || fail "the dashboard's port is open"
  say "the dashboard needs its token and the tunnel"
  serve deploy deploy/retrieval.yaml >"$work/serve.log" 2>&1 || fail "serve deploy: see serve.log"
  await 120 "the retrieval service runs" serving
}

submit() {  # ID ARGUMENTS...
  ray job submit --submission-id "$1" --no-wait --working-dir . -- deepcontrol train smoke model=/tmp/home/model \
    retrieval.address=retrieval "${@:2}" >"$work/submit-$1.log" 2>&1 || fail "ray job submit: see submit-$1.log"
}

train_and_lose_a_host() {
  submit train --out /tmp/home/runs/trial
  await 300 "the first step is logged" stepped
  runs $HEAD ServeReplica && runs $LEARNER LearnerRank && runs $ROLLOUT RolloutActor ||
    fail "an actor is not on its host. $(api jobs/train/logs | field 'answer["logs"]')"
  say "retrieval, the learner and rollout are on three hosts"
  kill -9 "${init[$ROLLOUT]}"
  say "the rollout host is gone, after step $(wc -l <"$work/host$HEAD/home/runs/trial/metrics.jsonl")"
  submit mistake train.stepz=1 --out /tmp/home/runs/mistake
  await 300 "the job has ended" ended train
  api jobs/train/logs | field 'answer["logs"]'
  [ "$(status train)" = SUCCEEDED ] || fail "the job is $(status train)"
  [ "$(wc -l <"$work/host$HEAD/home/runs/trial/metrics.jsonl")" = 6 ] || fail "steps were lost or repeated"
  [ "$(status mistake)" = FAILED ] || fail "a job with a wrong setting is $(status mistake)"
  say "the job SUCCEEDED, and one with a wrong setting FAILED"
}

job() { timeout 300 ray job submit --working-dir . -- deepcontrol "$@" >"$work/$1.log" 2>&1 || fail "see $1.log"; }

use_the_model() {  # from the one worker that is left, which has neither the model nor the index
  local run=home/runs/trial given=(device=cpu retrieval.index=/tmp/home/indexes/main)
  # Older weights at the same path must not be taken for the run's.
  mkdir -p "$work/host$LEARNER/$run" && cp -r "$work/inputs/tiny-model" "$work/host$LEARNER/$run/model"
  job evaluate "/tmp/$run" --questions /tmp/home/test.jsonl "${given[@]}"
  find "$work/host$LEARNER/home/.cache" -name model.safetensors \
    -exec cmp -s "$work/host$HEAD/$run/model/model.safetensors" {} \; -print | grep -q . ||
    fail "the trained weights did not reach the worker"
  ! grep 'blocking ray.get' "$work/evaluate.log" || fail "the copy was noisy"
  say "evaluate has scored the head's model on a worker"
  job serve "/tmp/$run" "${given[@]}"
  runs $LEARNER ServeReplica || fail "the agent is not on the worker"
  on $HEAD curl -sf http://127.0.0.1:8001/v1/chat/completions -H 'Content-Type: application/json' \
    -d '{"messages": [{"role": "user", "content": "Who is it?"}]}' | grep -q '"citations": *\[{' ||
    fail "the served agent cited nothing"
  say "the served agent searches the head's index, and answers"
}

take_down() {
  kill -- "-$tunnel"
  ray down "$CONFIG" --yes >"$work/down.log" 2>&1 </dev/null || fail "ray down: see down.log"
  say "ray down has returned"
  for n in 1 2 3; do
    [ ! -d "/proc/${init[$n]}" ] || await 300 "nothing but sshd runs on host $n" idle $n
  done
}

if [ $$ != 1 ]; then
  [ "$(id -u)" = 0 ] || fail "namespaces need root"
  for tool in ray sshd rsync ip curl; do command -v $tool >/dev/null || fail "$tool is not installed"; done
  [[ $(realpath "$VENV/bin/python") != /tmp/* && $VENV != /tmp/* ]] || fail "hosts cannot see $VENV: move it out of /tmp"
  work=$(mktemp -d /var/tmp/deepcontrol-trial.XXXXXX)
  # This script runs again as the first process of its own namespaces, so all that it starts ends with it,
  # and `ray stop` sees no other Ray on this computer.
  env -i PATH="$PATH" VENV="$VENV" LANG=C.UTF-8 HOME="$work/home" TMPDIR="$work/tmp" work="$work" \
    unshare --net --pid --mount --fork --kill-child --mount-proc deploy/trial.sh "$@" ||
    fail "logs and the hosts' files are kept in $work"
  rm -rf "$work"
  exit
fi

export CONFIG=$work/cluster.yaml RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 HF_HUB_OFFLINE=1
make_hosts
bring_up
if (($#)); then "$@"; else train_and_lose_a_host; use_the_model; fi
take_down
say PASSED
