"""Hidden states and replies from vLLM, for a target that the engine does not run."""
