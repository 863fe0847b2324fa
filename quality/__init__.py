"""Measures what an approximation does to a video. See docs/quality.md."""
