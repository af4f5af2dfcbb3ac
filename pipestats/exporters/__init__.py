"""Statistics for other systems: the table of metrics, windows, and periodic sending."""
