"""The integrations, as far as they run without an engine."""
