"""Run Diffusers-format video and image diffusion models fast on any hardware."""
