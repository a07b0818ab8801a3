apiVersion: 1
providers:
  - name: aviary
    type: file
    options:
      path: /var/lib/grafana/dashboards
