"""From the files that people have to token rows.

sources -> containers -> layouts -> turns (tokenizer, replies) -> store. `building` joins them, and `training` and
`prompts` are what the commands call.
"""
