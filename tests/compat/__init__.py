"""The drop-in calls."""
