global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # pipestats.serve(). Under torchrun, list one port for each local rank: 9464, 9465, ...
  - job_name: pipestats
    static_configs:
      - targets: ["127.0.0.1:9464"]

  # pipestats.push(). honor_labels keeps the job and instance that each push gives.
  - job_name: pushgateway
    honor_labels: true
    static_configs:
      - targets: ["127.0.0.1:9091"]
