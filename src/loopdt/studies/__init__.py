"""Data sets x arms x seeds, run side by side into one resumable folder."""
