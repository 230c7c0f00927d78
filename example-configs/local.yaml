# Machines that you already have. Muster sets them up and starts Ray, and never powers them off.
cluster_name: lab

provider:
  type: local
  head_ip: 192.168.1.10  # addresses or host names
  worker_ips:
    - 192.168.1.11
    - 192.168.1.12

auth:
  ssh_user: ubuntu
  # ssh_private_key: ~/.ssh/id_ed25519  # without it, the keys of your ssh-agent

# Every listed worker is used. With a lower `min_workers`, the rest join only when tasks wait.
min_workers: 2
