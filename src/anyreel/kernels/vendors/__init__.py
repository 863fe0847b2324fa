"""Adapters for vendors' dense attention kernels. Each declares what it needs and imports its package on first use."""
