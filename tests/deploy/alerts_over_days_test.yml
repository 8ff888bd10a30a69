# Unit tests of the alert rules over many days, for `promtool test rules`. One sample every six hours.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 6h

tests:
  - name: roles that have been dead for days still alert, and a retired pipeline is forgotten in the end
    interval: 6h
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="u1",role="worker"}', values: 1x3 stale}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="sink"}', values: 1x3 stale}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="server"}', values: 1x3 stale}
      - {series: 'embedstream_role_info{job="b",instance="u2",role="worker"}', values: 1x70}
      - {series: 'embedstream_role_info{job="b",instance="u2",role="sink"}', values: 1x70}
      - {series: 'embedstream_role_info{job="b",instance="u2",role="server"}', values: 1x70}
    promql_expr_test:
      - expr: &firing count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 13d
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent",job="a"}', value: 1}
          - {labels: '{alertname="EmbedstreamSinkAbsent",job="a"}', value: 1}
          - {labels: '{alertname="EmbedstreamServerAbsent",job="a"}', value: 1}
      - expr: *firing
        eval_time: 16d
        exp_samples: []
