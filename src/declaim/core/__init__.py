"""Plain types: errors, messages, media, usage, metadata, examples."""
