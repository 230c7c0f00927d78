# Ray runs in a container on every node. Muster installs docker where the machine has none.
cluster_name: docker

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

docker:
  image: rayproject/ray:2.61.0
  container_name: ray
  run_options:
    - --env TZ=UTC

max_workers: 4

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m5.large
  worker:
    min_workers: 1
    node_config:
      InstanceType: m5.large

# Setup and start commands run in the container, `initialization_commands` on the machine.
setup_commands:
  - ray --version
