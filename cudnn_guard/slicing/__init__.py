"""Recovery at the module: run the model's forward in slices. The loss and all that follows see the whole batch once."""
