"""The `aviary` command. Commands import Ray and torch only when they run."""
