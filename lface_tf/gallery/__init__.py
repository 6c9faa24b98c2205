"""Enrolled people: their file, the search among them, and its threshold."""
