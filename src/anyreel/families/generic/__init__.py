"""Any other Diffusers pipeline, driven from outside."""
