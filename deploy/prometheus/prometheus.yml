global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: embedstream # one job for each pipeline
    dns_sd_configs: # Compose answers with the address of every replica
      - names: [worker, sink, server]
        type: A
        port: 9400
