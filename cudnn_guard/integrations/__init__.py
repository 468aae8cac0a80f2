"""Guards for trainers that own the loop. Each module needs its framework, which is an optional extra."""
