"""`aviary run --embedded`: the same routes from one process and its workers, with no Ray."""
