"""Finding the side effects of the user's code while it runs a second time, each before it happens."""
