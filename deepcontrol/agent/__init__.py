"""A trained agent: where its settings come from, and answering with it, here or as a service."""
