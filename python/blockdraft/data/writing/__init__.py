"""Has the target write replies.

conversations -> replies (journal) -> reply_queue -> writers (the engine, server, ranks).
"""
