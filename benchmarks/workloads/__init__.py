"""Each module here registers its workloads with `benchmarks.harness.workload`."""
