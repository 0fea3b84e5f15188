"""HTTP transport, independent of any provider."""
