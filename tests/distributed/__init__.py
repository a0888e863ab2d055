"""Keys on several ranks."""
