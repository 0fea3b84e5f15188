"""Hosted models and compatible servers, over HTTP."""
