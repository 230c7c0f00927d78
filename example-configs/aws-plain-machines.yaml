# Three machines without Ray, as for a CI job. A node is ready when its start commands succeed.
#
#   muster exec aws-plain-machines.yaml --all-nodes 'cat ~/work/head-address'
cluster_name: plain
engine: none

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

max_workers: 2

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m5.large
  runner:
    min_workers: 2
    node_config:
      InstanceType: m5.large

setup_commands:
  - mkdir -p ~/work
head_start_ray_commands:
  - echo "$RAY_HEAD_IP" > ~/work/head-address
worker_start_ray_commands:
  - echo "$RAY_HEAD_IP" > ~/work/head-address

limits:
  max_hours: 2  # in case the job never reaches `muster down`
