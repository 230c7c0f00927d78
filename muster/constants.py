"""Every timeout and limit, and the names that Muster writes into the cloud."""

VERSION = "0.1.0"

# Tags

TAG_CLUSTER = "muster:cluster"
TAG_ROLE = "muster:role"
TAG_NODE_TYPE = "muster:node-type"

# Cluster files

PINNED_RAY = "2.61.0"
DEFAULT_ORPHAN_MINUTES = 15.0

# Providers

LAUNCH_VISIBLE_WITHIN_S = 300.0  # EC2 may leave a new instance out of listings for this long

# Transport and files

SSH_CONNECT_TIMEOUT_S = 10.0

# The node's agent

REPORT_PERIOD_S = 5.0
UNSTARTED_NODE_S = 30 * 60.0

# Engines

# The planner

# The monitor

REPORT_PORT = 44218
METRICS_PORT = 44217

# Commands on the laptop
