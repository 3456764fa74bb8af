"""The inference engines, and how new weights reach them."""
