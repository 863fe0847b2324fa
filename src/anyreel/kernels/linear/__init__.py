"""Linear layers for inference: pre-packed or quantized. `build.build_linear` picks one; `names` needs no torch."""
