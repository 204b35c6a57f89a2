"""One rollout, and the collection and evaluation built on it."""
