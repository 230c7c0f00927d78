"""The process on the head that keeps the cluster at the size and setup that it should have."""
