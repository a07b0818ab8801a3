"""What a service keeps from one run to the next: its keys, names, models and usage."""
