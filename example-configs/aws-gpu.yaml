# Several node types, none running until work asks for it. GPU types get an image with NVIDIA's drivers.
cluster_name: gpu

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

max_workers: 8

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps tasks off the head
    node_config:
      InstanceType: m5.large
  cpu:
    max_workers: 8
    node_config:
      InstanceType: c5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
  one-gpu:
    max_workers: 4
    labels: {workload: inference}
    node_config:
      InstanceType: g4dn.xlarge  # its CPUs, GPUs and memory are detected
  four-gpus:
    max_workers: 1
    idle_timeout_s: 60  # the dearest type goes soonest
    labels: {workload: training}
    disk_gb: 300
    node_config:
      InstanceType: g5.12xlarge

limits:
  idle_minutes: 60  # ends the whole cluster, head included
