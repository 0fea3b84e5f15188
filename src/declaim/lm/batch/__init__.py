"""Requests that travel through a provider's batch API."""
