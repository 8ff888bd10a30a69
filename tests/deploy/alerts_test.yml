# Unit tests of the alert rules, for `promtool test rules`. One sample a minute.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a busy, healthy worker raises nothing
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+6000x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 500x60}
      - {series: 'embedstream_dead_letters_total{job="a",instance="w1",reason="malformed"}', values: 0+1x60}
      - {series: 'embedstream_truncations_total{job="a",instance="w1"}', values: 0+10x60}
      - {series: 'embedstream_lost_input_total{job="a",instance="w1"}', values: 0x60}
      - {series: 'embedstream_broker_errors_total{job="a",instance="w1"}', values: 0x20 3x40}
      - {series: 'embedstream_rebalances_total{job="a",instance="w1"}', values: 1x30 3x30}
      - {series: 'embedstream_safe_path{job="a",instance="w1"}', values: 0x60}
      - {series: 'embedstream_guard_rescues_total{job="a",instance="w1",rung="alone"}', values: 0x60}
      - {series: 'embedstream_batch_budget_tokens{job="a",instance="w1"}', values: 0x5 512x55}
      - {series: 'process_start_time_seconds{job="a",instance="w1"}', values: 1x30 2x30}
      - {series: 'embedstream_model_info{job="a",instance="w1",fingerprint="f1"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="w2",fingerprint="f1"}', values: 1x60}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples: []

  - name: an idle worker raises nothing
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 5x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 0x60}
      - {series: 'embedstream_dead_letters_total{job="a",instance="w1",reason="malformed"}', values: 0x60}
      - {series: 'embedstream_truncations_total{job="a",instance="w1"}', values: 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: a backfill that is catching up raises nothing
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+6000x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 9000000-6000x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: another program's restarts are not ours
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="b",instance="x"}', values: 1+1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: no worker at all
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x10 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent"}', value: 1}

  - name: lag and no commits
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 5x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 7x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamStalled"}', value: 1}

  - name: lag that grows under load
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+6000x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 50000+1000x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamFallingBehind"}', value: 1}

  - name: input lost to retention
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_lost_input_total{job="a",instance="w1"}', values: 0x55 4x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamInputLost"}', value: 1}

  - name: two fingerprints in one group
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="w1",fingerprint="f1"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="w2",fingerprint="f2"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamMixedModels"}', value: 1}

  - name: a broker that stays away
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x30 0x30}
      - {series: 'embedstream_broker_errors_total{job="a",instance="w1"}', values: 0x30 0+5x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamNotReady"}', value: 1}
          - {labels: '{alertname="EmbedstreamBrokerErrors"}', value: 1}

  - name: a worker in a restart loop
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="a",instance="w1"}', values: 1+1x60}
      - {series: 'embedstream_rebalances_total{job="a",instance="w2"}', values: 0+2x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamRestarting"}', value: 1}
          - {labels: '{alertname="EmbedstreamRebalancing"}', value: 1}

  - name: input that does not suit the settings
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+6000x60}
      - {series: 'embedstream_dead_letters_total{job="a",instance="w1",reason="malformed"}', values: 0+100x60}
      - {series: 'embedstream_truncations_total{job="a",instance="w1"}', values: 0+1000x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamDeadLetters"}', value: 1}
          - {labels: '{alertname="EmbedstreamTruncating"}', value: 1}

  - name: a device in trouble
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_safe_path{job="a",instance="w1"}', values: 0x50 1x10}
      - {series: 'embedstream_guard_rescues_total{job="a",instance="w1",rung="safe_path"}', values: 0x50 9x10}
      - {series: 'embedstream_batch_budget_tokens{job="a",instance="w1"}', values: 512x50 256x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamSafePath"}', value: 1}
          - {labels: '{alertname="EmbedstreamRescues"}', value: 1}
          - {labels: '{alertname="EmbedstreamOutOfMemory"}', value: 1}
