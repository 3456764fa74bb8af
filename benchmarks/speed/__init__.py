"""The workload and the baselines that the speed benchmarks share."""
