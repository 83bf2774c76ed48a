"""From the files that people have to token rows.

sources -> containers -> layouts -> selection -> turns (tokenizer, replies) -> store. `building` joins them, `tally`
reports on them, and `training` and `prompts` are what the commands call.

Where the target writes: conversations -> replies (journal) -> reply_queue -> writers (the engine, server, ranks).
"""
