"""Train, evaluate and export DFlash speculative-decoding drafters."""
