"""Turns records of any known layout into chats and token rows. `reading` has the way in."""
