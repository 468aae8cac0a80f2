"""Recovery at the step: run a failed backward pass again from the model, or roll back and call the function again."""
