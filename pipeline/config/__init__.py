"""One typed, validated config, from a preset or a YAML file."""
