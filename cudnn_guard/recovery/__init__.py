"""What every place of recovery shares: the ladder of remedies, cuDNN's flags, and the memory of what worked."""
