"""Searches for the fastest settings that stay within a PSNR bound of the exact run. `session.tune` is the way in."""
