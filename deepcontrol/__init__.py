"""What users call: the command line, the training loop and evaluation."""
