"""Keeps the weights of a model's repeated blocks on the device, in host memory or on disk."""
