"""Pages, plots and wording, from a result."""
