# No public addresses: SSH goes through AWS Session Manager.
#
# This machine needs the AWS CLI and its Session Manager plugin. The subnet needs a NAT gateway, through which the
# nodes reach Session Manager, EC2's API and the package index. Put in your own subnet's id, in both places.
cluster_name: private

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  use_internal_ips: true
  ssh_cidrs: [10.0.0.0/8]
  head_policies:  # workers are reached through the head
    - arn:aws:iam::aws:policy/AmazonSSMManagedInstanceCore

auth:
  ssh_user: ubuntu
  ssh_proxy_use_node_id: true  # %h is the instance id
  ssh_proxy_command: >-
    aws ssm start-session --region us-west-2 --target %h
    --document-name AWS-StartSSHSession --parameters portNumber=%p

max_workers: 4

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m5.large
      SubnetIds: [subnet-0123456789abcdef0]
  worker:
    min_workers: 1
    node_config:
      InstanceType: m5.large
      SubnetIds: [subnet-0123456789abcdef0]
