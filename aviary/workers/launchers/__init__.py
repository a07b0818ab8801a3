"""The places where a group's workers can run: Ray actors, child processes, or a thread."""
