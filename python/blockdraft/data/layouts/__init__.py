"""Turns records of any known layout into chats and token rows.

`reading` takes a source's records through batches -> columns -> merging. `columns` gives each record to `token_rows`,
`requests` (logs) or `chats` (messages, content, tools).
"""
