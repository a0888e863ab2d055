"""What holds for every call."""
