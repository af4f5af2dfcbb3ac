# docker compose -f grafana/compose.yml up, then open http://127.0.0.1:3000
#
# A container on a bridge network can't reach a pipeline that serves on the host's loopback. So all
# three share the host's network, and each is told to listen on loopback only.
name: pipestats

services:
  prometheus:
    image: prom/prometheus:v2.42.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  pushgateway:
    image: prom/pushgateway:v1.5.1
    network_mode: host
    command:
      - --web.listen-address=127.0.0.1:9091

  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pipestats.json
    volumes:
      - ./provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./dashboard.json:/etc/grafana/dashboards/pipestats.json:ro
