# A real Ray cluster whose nodes are processes on this machine: no account, no root, only loopback.
# It needs Muster's `embedded` extra.
#
#   muster up example-configs/embedded.yaml -y
#   muster submit example-configs/embedded.yaml example-configs/demo_job.py
#   muster down example-configs/embedded.yaml -y
cluster_name: embedded

provider:
  type: embedded

max_workers: 3
# Short, so that you can watch the cluster shrink again.
idle_timeout_minutes: 0.5

head_node_type: head
available_node_types:
  head:
    # With no CPUs on the head, every task needs a worker.
    resources: {CPU: 0}
  worker:
    # What Ray is told. The nodes share this machine's real cores.
    resources: {CPU: 2}
    min_workers: 1
    max_workers: 3
