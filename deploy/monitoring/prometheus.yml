global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Any one address of a service gives all of its totals. List one, or they are counted twice.
  - job_name: aviary
    authorization:
      credentials_file: /run/secrets/aviary_api_key
    static_configs:
      - targets: ["aviary:8000"]
