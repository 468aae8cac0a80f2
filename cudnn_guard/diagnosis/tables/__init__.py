"""Published facts about GPUs, drivers, builds and cuDNN, kept as data. Each table names its source."""
