# An on-demand head with a large disk, and spot workers with a second EBS volume.
cluster_name: spot-ebs

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c  # in order of preference
  cache_stopped_nodes: false

max_workers: 6

head_node_type: head
available_node_types:
  head:
    disk_gb: 140  # the root volume, whatever the image calls it
    node_config:
      InstanceType: m5.large
  spot:
    min_workers: 2
    instance_types: [m5a.large, m6i.large]  # tried when m5.large is sold out
    spot_fallback: on-demand                # and when all three are
    node_config:
      InstanceType: m5.large
      InstanceMarketOptions:
        MarketType: spot
      BlockDeviceMappings:
        - DeviceName: /dev/sda1  # Ubuntu's root device
          Ebs: {VolumeSize: 100, VolumeType: gp3}
        - DeviceName: /dev/sdf   # blank: format and mount it in `initialization_commands`
          Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 250, DeleteOnTermination: true}

limits:
  max_hours: 12  # a forgotten cluster ends by itself
