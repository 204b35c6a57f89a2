"""A network together with everything it needs to act."""
