# Aviary, Prometheus and Grafana, on this machine's loopback. See docs/deployment.md.
name: aviary

services:
  aviary:
    image: aviary:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [aviary, run, --host, 0.0.0.0, --model, "${MODEL:-SmolLM2-135M-Instruct}"]
    environment:
      AVIARY_API_KEY: "${AVIARY_API_KEY:?set AVIARY_API_KEY to a key of your choice}"
      AVIARY_ADMIN_READ_KEY:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["weights:/weights", "state:/state"]
    shm_size: 1gb
    stop_grace_period: 40s # Streams get 20 of them.
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    configs: [{source: scrape_key, target: /run/secrets/aviary_api_key}]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: "${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD for the user admin}"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../deploy/monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../deploy/monitoring/grafana/dashboards:/var/lib/grafana/dashboards:ro
    restart: unless-stopped

configs:
  # An API key sees no other team's spend.
  scrape_key: {content: "${AVIARY_ADMIN_READ_KEY:-${AVIARY_API_KEY}}"}

volumes:
  weights:
  state:
  prometheus:
