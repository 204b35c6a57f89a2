"""Looks inside a policy: where it fails, and what each loop does."""
