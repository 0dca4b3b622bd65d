"""The planner's answer as data, and its text and JSON forms."""
