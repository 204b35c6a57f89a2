"""The methods that a transformer is compared with, and SAC, on one actor-critic core."""
