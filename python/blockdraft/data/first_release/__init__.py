"""Finds the rows, replies and prompts of release 0.1, which stored them under other keys or not at all."""
