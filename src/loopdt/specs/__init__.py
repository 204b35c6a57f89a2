"""Types that every other package shares: spaces, batches, settings and errors."""
