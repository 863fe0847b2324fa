"""Trains the bundled demo model on clips that it draws itself. See docs/demo-model.md."""
