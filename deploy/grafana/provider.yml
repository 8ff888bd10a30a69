apiVersion: 1
providers:
  - name: embedstream
    type: file
    options:
      path: /etc/grafana/dashboards
