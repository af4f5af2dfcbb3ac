"""Why the loop runs as fast as it does, and what would make it faster."""
