"""From a YAML file to a frozen, validated model config."""
