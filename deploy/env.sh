# What Ray and its jobs need on every machine. setup-node.sh has ~/.bashrc read it.
export PATH="$HOME/deepcontrol/.venv/bin:$PATH"
export RAY_USAGE_STATS_ENABLED=0
export RAY_JOB_STOP_WAIT_TIME_S=900  # `ray job stop` would kill a job 3 s into its last checkpoint
export RAY_COLOR_PREFIX=0  # no escape codes in job logs
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
ulimit -Sn "$(ulimit -Hn)" 2>/dev/null || true
