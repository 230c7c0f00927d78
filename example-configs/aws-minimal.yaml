# A head and one to three workers. Muster picks a current Ubuntu and installs Ray.
cluster_name: minimal

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # `down` terminates, so no disk is left to bill

max_workers: 3

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m5.large
  worker:
    min_workers: 1
    node_config:
      InstanceType: m5.large
