"""Nodes that are folders and processes on this machine."""
