"""The program that runs on every node. Python 3.6's standard library alone, and relative imports only."""
