"""What is tuned, and the records that a build applies."""
