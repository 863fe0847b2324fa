"""`anyreel serve`: OpenAI's video and image API over a queue that survives crashes, and a web page."""
