"""The objective and the training loop. Nothing here imports an environment."""
