"""Decides what to buy and what to end, and carries it out."""
