apiVersion: 1

providers:
  - name: pipestats
    type: file
    options:
      path: /etc/grafana/dashboards
