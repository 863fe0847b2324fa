"""Where a runner lives: this process, local processes, or a Ray cluster. See docs/workers.md.

A worker imports this package before torch, to be heard from at once, so nothing is imported here.
"""
