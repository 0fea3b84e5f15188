"""Conversion of signatures to messages, and of replies to typed fields."""
