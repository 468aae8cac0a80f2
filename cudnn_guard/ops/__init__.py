"""Recovery at the operation: run one failing call again, in place. Nothing is rolled back, and no rank notices."""
