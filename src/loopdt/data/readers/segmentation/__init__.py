"""Turns parsed rows into episodes. `build_episodes` runs the stages.

Each stage is a pure function of immutable values. All of them apply one precedence:

1. What the user states: reading options, and columns assigned with `--column`.
2. What the file states: a producer's metadata, ids, groups, step counters and flags.
3. What the values imply. This adds a boundary or removes a row only on strong evidence.

Conflicting evidence raises an `InputError` that names both readings and the option that selects
each. Every removed row, shift, reordering and inferred boundary is recorded in a note.
"""
