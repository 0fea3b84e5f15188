"""Lenient conversion of reply values to declared types."""
