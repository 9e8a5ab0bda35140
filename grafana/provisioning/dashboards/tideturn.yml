apiVersion: 1
providers:
  - name: tideturn
    type: file
    options:
      path: /etc/grafana/dashboards
