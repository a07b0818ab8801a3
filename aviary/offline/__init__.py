"""Engines with no server in front of them: in this process, in a child, or on Ray workers."""
