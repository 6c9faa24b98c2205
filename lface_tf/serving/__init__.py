"""Writes exports."""
