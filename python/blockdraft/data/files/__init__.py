"""Reads the records of files, whatever their container and compression. `containers` is the way in."""
