"""Says which enrolled person a photo shows.

Start at `gallery.py`. A gallery keeps its people in a file (`store`), searches them in memory
(`index`), sets a `threshold` for their number, and checks new photos (`enrolling`).
"""
