"""Plans a request, runs it, and reports what ran."""
