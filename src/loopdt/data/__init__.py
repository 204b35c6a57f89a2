"""Episodes, and how they are read, stored, split and sampled."""
