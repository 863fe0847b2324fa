"""Block-sparse attention in Triton. `kernel` imports without Triton; `launch` and `programs` need it."""
