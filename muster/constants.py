"""Every timeout and limit, and the names that Muster writes into the cloud."""

VERSION = "0.1.0"

# Tags

TAG_CLUSTER = "muster:cluster"
TAG_ROLE = "muster:role"
TAG_NODE_TYPE = "muster:node-type"

# Cluster files

PINNED_RAY = "2.61.0"
DEFAULT_ORPHAN_MINUTES = 15.0
MAX_CONFIG_BYTES = 1024 * 1024
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 50_000  # counted with every alias expanded
MAX_CONFIG_EXPANDED_CHARS = 8 * 1024 * 1024
MAX_CONFIG_PROBLEMS = 100  # of each severity
MAX_SALVAGED_BLOCKS = 20
MAX_CLUSTER_NAME_CHARS = 100
MAX_USER_TAGS = 38  # of the 50 that EC2 allows; Muster puts up to 12 on an instance
MAX_TAG_KEY_CHARS = 127
MAX_TAG_VALUE_CHARS = 256

# Providers

FILE_LOCK_POLL_S = 0.02
REGISTRY_LOCK_WAIT_S = 30.0
LOCAL_TOKENS_KEPT = 100  # launch tokens remembered for each existing host
EMBEDDED_ENDED_LISTED_S = 3600.0
EMBEDDED_KILL_GRACE_S = 2.0  # between SIGTERM and SIGKILL
EMBEDDED_KILL_WAIT_S = 30.0
EMBEDDED_OBJECT_STORE_BYTES = 200 * 2**20
EMBEDDED_PORTS = range(20000, 32768)  # above Ray's worker ports, below those that the system hands out
LAUNCH_VISIBLE_WITHIN_S = 300.0  # EC2 may leave a new instance out of listings for this long

# AWS

AWS_CONNECT_TIMEOUT_S = 5.0
AWS_READ_TIMEOUT_S = 20.0
AWS_LAUNCH_READ_TIMEOUT_S = 45.0
AWS_ATTEMPTS = 4
AWS_CONNECTIONS = 32
AWS_CLOCK_SKEW_S = 3.0  # a smaller difference from AWS's clock is noise
AWS_FIRST_PAUSE_S = 0.2
AWS_LONGEST_PAUSE_S = 4.0
AWS_REPLAYS = 4  # of one launch request, before its caller is told to come back
AWS_NEW_ID_S = 8.0  # how long one call waits for a new instance to be known
AWS_NEW_RESOURCE_S = 20.0  # the same for a security group, key pair or role
AWS_NEW_TAGS_S = 60.0  # until then, a denial may only mean that IAM does not see a new instance's tags
AWS_NEW_POLICY_S = 30.0  # for a change to the head's policy to spread
AWS_NEW_PROFILE_S = 120.0
AWS_BATCH = 500
AWS_FACTS_TTL_S = 7 * 86400.0
AWS_PRICE_TIMEOUT_S = 3.0
AWS_SPOT_PRICE_TTL_S = 3600.0
AWS_UNKNOWN_PRICE_TTL_S = 900.0
AWS_LOWEST_PRICE = 0.0002  # dollars an hour; nothing on EC2 is cheaper
AWS_TIDY_S = 600.0
AWS_TIDY_POLL_S = 2.0
AWS_TIDY_GRACE_S = 15.0  # for a terminated instance to be listed as ending
AWS_IMAGE_S = 2 * 3600.0
AWS_MAX_POLICY_CHARS = 6144  # of a managed policy, without white space
AWS_MAX_TAGS = 50
AWS_MAX_USER_DATA = 16384
AWS_OWN_USER_DATA = 5120  # the part of it that is set aside for Muster
DEFAULT_ROOT_GB = 100
LOCK_LEASE_S = 30.0
LOCK_RENEW_S = 8.0
LOCK_SETTLE_S = 3.0
LOCK_POLL_S = 2.0
GARBAGE_MIN_AGE_S = 15 * 60.0

# Transport and files

SSH_CONNECT_TIMEOUT_S = 10.0
SSH_PING_AFTER_S = 5.0  # of silence
SSH_PING_DEADLINE_S = 25.0  # for the answer; then the node counts as vanished
SSH_MAX_SESSIONS = 10  # sshd's default
SSH_SESSION_WAIT_S = 120.0  # for one of them to come free
SSH_WINDOW_BYTES = 16 * 2**20
SSH_PACKET_BYTES = 128 * 2**10
PROCESS_EXIT_WAIT_S = 1.0  # for a local command that was told to end
HOST_KEY_STEP_S = 60.0
TRANSFER_REPORT_PERIOD_S = 0.2

# The node's agent

REPORT_PERIOD_S = 5.0
UNSTARTED_NODE_S = 30 * 60.0
AGENT_CALL_S = 90.0
AGENT_LEAVE_S = 180.0
CLOUD_INIT_WAIT_S = 1200
APT_LOCK_WAIT_S = 600
WATCHDOG_POLL_S = 2
REBOOT_GRACE_S = 45  # for an `up` to come, before a head that has booted again carries on by itself
SHM_PERCENT = 33  # of available memory, for a container
SHM_MAX_BYTES = 200 * 10**9
# Those that apply inside the agent are in updater/agent/limits.py, since it travels alone.

# Engines

RAY_PORT = 6379
RAY_LOAD_PERIOD_MS = 100  # how often Ray gathers pending demand; its own default is 1,000
RAY_SHAPES_REPORTED = 1000  # kinds of waiting task that one node reports; Ray's own default is 100
ENGINE_CALL_TIMEOUT_S = 5.0
ENGINE_RECONNECT_MS = 500  # the longest wait between attempts to reach a restarting Ray
ENGINE_FAILURES_SHOWN = 20  # all that `ray status` prints
LEAVE_GRACE_S = 5  # between SIGTERM and SIGKILL when a node leaves its cluster
IDLE_CPU_FRACTION = 0.05  # with `engine: none`, a node below this is idle

# The planner

DEMAND_SETTLE_S = 1.0  # a driver that lacks Muster's variables reports its backlog only this often
JOIN_SETTLE_S = 2.0  # work that moved onto a new node can still show as queued for this long
GANG_JOIN_SETTLE_S = 0.5
DRAIN_HORIZON_S = 5.0  # a backlog's rate of shrinking is measured over this long
HELD_AFTER_S = 30.0
UPSCALING_MIN_PENDING = 5  # upscaling_speed always allows this many nodes to be on their way
PLANNER_WORK = 32_000  # steps for one search, each about one try of a shape on a node
PLANNER_FEW_SHAPES = 8  # up to this many get twice the steps
PLANNER_FILL_BRANCHES = 1_500  # for the best way to fill one node
PLANNER_MAX_ROWS = 48  # with more shapes and limits than this, packing is greedy
PLANNER_GANG_TRIALS = 48
MAX_SCENARIO_NODES = 100_000
MAX_SCENARIO_NUMBER = 10**15
PLANNER_GAP = 0.002  # the search stops this close to the lowest possible cost
PLANNER_DOUBT = 0.04  # an unproven shortfall below this share of the empty nodes waits until they fill

# The monitor

REPORT_PORT = 44218
METRICS_PORT = 44217
PASS_PERIOD_S = 0.25
LONGEST_PASS_PERIOD_S = 2.0
IDLE_CPU_SHARE = 0.025  # passes slow down to stay within this share of a core
SNAPSHOT_STALE_S = 10.0
JOB_COUNT_PERIOD_S = 2.0
LONGEST_BULLETIN_PERIOD_S = 5.0
SAVE_PERIOD_S = 5.0
LISTING_PERIOD_S = 10.0
BUSY_LISTING_PERIOD_S = 2.0  # while a node is on its way or silent
LISTING_STALE_S = 60.0  # nothing is bought or given up on with an older listing
LISTING_LAG_S = 30.0  # how long a listing may contradict a call that succeeded
PRICES_PERIOD_S = 3600.0
CONTINUOUS_SYNC_PERIOD_S = 5.0
LONGEST_BACKOFF_S = 15.0
NODE_THREADS = 48
KEY_SWAPS_AT_ONCE = 4
LAUNCH_BATCH = 100
LAUNCHES_AT_ONCE = 4
POOL_REST_S = 60.0
BAD_REQUEST_REST_S = 300.0
BOOT_DIAL_TIMEOUT_S = 0.9  # TCP backs off, so many short tries notice a new sshd sooner than one long one
SILENT_DIAL_TIMEOUT_S = 4.0
BOOT_DEADLINE_S = 900.0
DIAGNOSE_AFTER_S = 20.0
JOIN_DEADLINE_S = 60.0  # from the end of the start commands
START_DEADLINE_S = 900.0  # for the start commands themselves
ENGINE_GRACE_S = 5.0
POLL_AFTER_S = 12.0  # a node that sends no report is asked for one
SILENT_S = 30.0
STALLED_S = 600.0  # a silent node that still answers TCP and is still in the engine may only be overloaded
REPAIR_MEMORY_S = 600.0  # an engine that dies again this soon is not restarted again
FAILED_UPDATE_KEEP_S = 1800.0  # a node that an update broke waits this long for a corrected file
DRAIN_REFUSED_REST_S = 10.0
ERRAND_RETRY_S = 2.0
REJECTED_KEY_RETRY_S = 6.0
FAILURE_LINES = 20
CLOSING_PATIENCE_S = 300.0  # a head that cannot end itself through the API then powers off
SETUP_FAILURES_IN_A_ROW = 3
SETUP_RETRY_S = 1800.0
ASSUMED_JOIN_S = 60.0  # until a node has been seen to join
RECENT_FAILURES = 20
REPEAT_EXPLANATION_S = 15.0  # a demand that was gone this long is explained again
REPORT_BYTES = 256_000
WAITING_SAID_AFTER_S = 3.0  # a reason must last this long to be logged and told to drivers
FIRST_PRICES_WAIT_S = 5.0
STOPPING_WAIT_S = 60.0  # for a node that is stopping, before a new one is bought instead
RAY_READ_PERIOD_S = RAY_LOAD_PERIOD_MS / 1000
PLAIN_READ_PERIOD_S = 1.0  # with `engine: none`, which learns nothing between reports
DRAIN_SETTLE_S = 2.0  # a snapshot may miss work that reached a node just before its drain
LEAST_WARNING_S = 5.0  # even a limit that is already passed warns this long before it acts
LONGEST_ERRAND_PAUSE_S = 300.0
REFUSED_END_RETRY_S = 30.0
BUSY_CORES = 0.5  # a large machine is in use at this load, however small a share of it that is
# EC2's buckets, as size and refill a second.
LAUNCH_CALL_BUCKET = (5, 2.0)
LAUNCH_NODE_BUCKET = (1000, 2.0)
END_CALL_BUCKET = (50, 5.0)
END_NODE_BUCKET = (1000, 20.0)
KEY_SWAP_BUCKET = (40, 4.0)  # each makes two CreateTags calls
SMALLEST_PACED_BATCH = 20
FULL_DISK_FRACTION = 0.9
QUIET_CPU_FRACTION = 0.1
LIMIT_WARNING_FRACTION = 0.8
BUDGET_FREEZE_FRACTION = 0.95
NODE_DEADLINE_GRACE_S = 120.0  # the monitor ends a cluster in order; each node is the backstop
LOG_BYTES = 5_000_000
LOG_BACKUPS = 3
NODE_LOG_BYTES = 256_000
NODE_LOGS_KEPT = 500

# Commands on the laptop

GC_AFTER_OBJECTS = 200_000
KNOWN_HEAD_TIMEOUT_S = 1.5
STATUS_CONNECT_TIMEOUT_S = 5.0
MONITOR_STALE_S = 10.0
MONITOR_START_DEADLINE_S = 60.0
MONITOR_INSTALL_TIMEOUT_S = 900.0
HEAD_POLL_S = 1.0
PROGRESS_POLL_S = 0.25
OLD_HEAD_DEADLINE_S = 120.0  # for SSH to a head that was already running
EXPLAIN_KEY_AFTER_S = 10.0
PROMPT_PRICE_WAIT_S = 3.0
UNATTENDED_PRICE_WAIT_S = 0.1
SWEEP_SETTLE_S = 1.0  # an instance that was just launched may be missing from the first listing
SWEEP_POLL_S = 0.3
SWEEP_DOUBT_S = 10.0  # the same as SWEEP_SETTLE_S, after a launch that got no answer
SWEEP_ASK_AGAIN_S = 5.0
SWEEP_EXPLAIN_S = 3.0
SIGNAL_ECHO_S = 0.3  # shells and wrappers pass a signal on, so one Ctrl-C or hang-up may arrive twice
EXPLAIN_WAIT_AFTER_S = 30.0
RECONNECT_DEADLINE_S = 600.0
HEAD_ROLE_DEADLINE_S = 180.0
LAUNCH_REPLAY_DEADLINE_S = 120.0
LOCK_WAIT_S = 45.0  # longer than a dead holder's lease
DOWN_DEADLINE_S = 300.0
DEFAULT_RUN_MAX_HOURS = 6.0
BAKE_SUFFIX = "+bake"  # `bake` launches its nodes as a cluster of their own, named so
BAKE_LEASE_S = 300.0  # such a node ends itself this long after `bake` last spoke to it
EBS_USD_PER_GB_MONTH = 0.08
TRANSFER_LINE_PERIOD_S = 5.0  # between progress lines, with no terminal
RELAY_POLL_S = 0.1  # how soon a resized terminal is noticed
SIGNAL_GRACE_S = 3  # an interrupted remote command gets this long before each harder signal
NODES_AT_ONCE = 32  # for work that ends by itself; `exec --all-nodes` starts on every node
CONNECTS_AT_ONCE = 8
LONGEST_LINE_BYTES = 65_536
FOLLOW_SILENCE_S = 20.0  # a followed log's connection counts as lost after this
RECONNECT_PAUSE_S = 2.0
SYNC_DEADLINE_S = 1800.0
SYNC_POLL_S = 0.25
UPLOADS_AT_ONCE = 4
DUMP_FILE_BYTES = 5_000_000  # of each file, its end
DUMP_SILENCE_S = 120.0
DASHBOARD_PORT = 8265
