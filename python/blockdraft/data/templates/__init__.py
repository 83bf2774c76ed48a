"""Renders chats with the target's chat template, for `tokenizer` and `turns`."""
