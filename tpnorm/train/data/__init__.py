"""From files of text to batches of tokens. Nothing here communicates between ranks."""
