"""What carries out a step plan on a device."""
