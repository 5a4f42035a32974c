"""The headline workloads, each a problem file in KernelBench's format."""
