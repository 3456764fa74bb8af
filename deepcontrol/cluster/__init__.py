"""The Ray cluster: connecting to it, placing actors on it, and the services that a job owns."""
