"""The retrieval service on Ray Serve, and its HTTP interface."""
