"""Turns a file into episodes, in three stages that every format shares.

`roles` decides from their names what the columns are. `tables` or `trees` reads those columns
into `Rows`. `segmentation` turns the rows into episodes. The other modules open one container.
"""
