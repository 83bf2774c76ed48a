"""From the files that people have to token rows.

sources -> files/ -> layouts/ -> selection -> turns (tokenizer, templates/, writing/) -> storage/. `building` joins
them, `tally` reports on them, and `training` and `prompts` are what the commands call.
"""
