"""Models that load at their first request, and take turns in one machine's memory."""
