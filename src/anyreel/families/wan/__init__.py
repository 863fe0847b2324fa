"""Wan text-to-video, on stages of our own."""
