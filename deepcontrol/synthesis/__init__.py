"""Questions from documents."""
