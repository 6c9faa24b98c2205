"""Turns a network from elsewhere into a model of ours, and checks it."""
