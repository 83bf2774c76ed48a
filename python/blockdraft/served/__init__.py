"""`eval --server`: a running engine writes the replies, and its count of rounds is set beside that of their replay."""
