"""Models that are ready for use: their networks, their folders and their import."""
