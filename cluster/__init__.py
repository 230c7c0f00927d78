"""What a user does to a cluster, as functions that report events."""
