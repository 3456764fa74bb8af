"""The back ends that rank passages, and the encoders that they use."""
