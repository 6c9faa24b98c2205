"""Audits a face model at one threshold, group by group, and compares audits."""
