"""Transforms of a module that change how it runs, not what it is."""
