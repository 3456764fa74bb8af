# For a Prometheus on the head, where this file is ~/deepcontrol/deploy/prometheus.yml.
global:
  scrape_interval: 10s
scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: ../../.ray/auth_token  # without it, Ray answers 401
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
