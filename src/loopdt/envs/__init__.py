"""Tasks, their scores, and stepping many episodes at once."""
