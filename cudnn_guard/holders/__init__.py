"""What holds a GPU's memory, and which change to the program would make it fit."""
