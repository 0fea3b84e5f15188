"""Programs as YAML files."""
