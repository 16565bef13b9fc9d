"""Subscribers to a job's events: progress, time left and the trace."""
