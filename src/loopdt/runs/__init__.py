"""A run joins data, training and evaluation in one resumable folder."""
