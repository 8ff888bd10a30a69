# Unit tests of the alert rules, for `promtool test rules`. One sample a minute.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a busy, healthy worker raises nothing
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="b",instance="x"}', values: 1+1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: no worker at all
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x10 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent"}', value: 1}

  - name: lag and no commits
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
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

  - name: the worker and the sink are dead while the server lives
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="v1",role="server"}', values: 1x60}
      - {series: 'embedstream_ready{job="a",instance="v1"}', values: 1x60}
    promql_expr_test:
      - expr: &firing_where count by (alertname, job, role) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent",job="a"}', value: 1}
          - {labels: '{alertname="EmbedstreamSinkAbsent",job="a"}', value: 1}

  - name: only the server ever started
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="v1",role="server"}', values: 1x60}
      - {series: 'embedstream_ready{job="a",instance="v1"}', values: 1x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent"}', value: 1}

  - name: the server is dead
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="v1",role="server"}', values: 1x10 stale}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamServerAbsent",job="a"}', value: 1}

  - name: one pipeline's processes do not stand in for another's
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="u1",role="worker"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="sink"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="server"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="b",instance="u2",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="u2",role="sink"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="u2",role="server"}', values: 1x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent",job="a"}', value: 1}
          - {labels: '{alertname="EmbedstreamSinkAbsent",job="a"}', value: 1}
          - {labels: '{alertname="EmbedstreamServerAbsent",job="a"}', value: 1}

  - name: a pipeline that never had a sink or a server, beside one that has
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="u1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="u1",role="sink"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="u1",role="server"}', values: 1x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: separate processes are replaced by `up`
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="worker"}', values: _x12 1x48}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="sink"}', values: _x12 1x48}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="server"}', values: _x12 1x48}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: workers scale to zero while the input is idle
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker",scales_to_zero="true"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink",scales_to_zero="true"}', values: 1x60}
      - {series: 'embedstream_freshness_seconds{job="a",instance="k1",scales_to_zero="true"}', values: 0x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: workers without a sink scale to zero
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker",scales_to_zero="true"}', values: 1x10 stale}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: workers stay at zero although input waits
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker",scales_to_zero="true"}', values: 1x10 stale}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink",scales_to_zero="true"}', values: 1x60}
      - {series: 'embedstream_freshness_seconds{job="a",instance="k1",scales_to_zero="true"}', values: 0x30 60+60x29}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamAbsent",job="a"}', value: 1}
          - {labels: '{alertname="EmbedstreamStale",job="a"}', value: 1}

  - name: a stalled worker of 0.1.0, which reports no role
    interval: 1m
    input_series:
      - {series: 'embedstream_ready{job="a",instance="w1"}', values: 1x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 7x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 5x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamStalled",job="a"}', value: 1}

  - name: a busy worker does not hide a stalled sink
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink"}', values: 1x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 5x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+6000x60}
      - {series: 'embedstream_lag_messages{job="a",instance="k1"}', values: 0+6000x60}
      - {series: 'embedstream_messages_total{job="a",instance="k1",outcome="stored"}', values: 5x60}
      - {series: 'embedstream_freshness_seconds{job="a",instance="k1"}', values: 0+60x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamStalled",job="a",role="sink"}', value: 1}
          - {labels: '{alertname="EmbedstreamStale",job="a"}', value: 1}

  - name: under `up`, a busy sink does not hide a stalled worker
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="u1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="sink"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="server"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_lag_messages{job="a",instance="u1",role="worker"}', values: 7x60}
      - {series: 'embedstream_messages_total{job="a",instance="u1",role="worker",outcome="embedded"}', values: 5x60}
      - {series: 'embedstream_lag_messages{job="a",instance="u1",role="sink"}', values: 0x60}
      - {series: 'embedstream_messages_total{job="a",instance="u1",role="sink",outcome="stored"}', values: 0+60x60}
      - {series: 'embedstream_lag_messages{job="b",instance="w1"}', values: 0x60}
      - {series: 'embedstream_messages_total{job="b",instance="w1",outcome="embedded"}', values: 5x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamStalled",job="a",role="worker"}', value: 1}

  - name: a fast worker does not hide a sink that falls behind
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink"}', values: 1x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 5x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+600000x60}
      - {series: 'embedstream_lag_messages{job="a",instance="k1"}', values: 50000+1000x60}
      - {series: 'embedstream_messages_total{job="a",instance="k1",outcome="stored"}', values: 0+6000x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamFallingBehind",job="a",role="sink"}', value: 1}

  - name: a sink's rows do not dilute the share of dead letters
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="k1",role="sink"}', values: 1x60}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 0x60}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0+1000x60}
      - {series: 'embedstream_lag_messages{job="a",instance="k1"}', values: 0x60}
      - {series: 'embedstream_messages_total{job="a",instance="k1",outcome="stored"}', values: 0+50000x60}
      - {series: 'embedstream_dead_letters_total{job="a",instance="w1",reason="malformed"}', values: 0+20x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamDeadLetters",job="a"}', value: 1}

  - name: a server's other model is not a mix of workers' models
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="u1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="sink"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="u1",role="server"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="a",instance="v1",role="server"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="u1",fingerprint="f1"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="u1",fingerprint="f2"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="w1",fingerprint="f1"}', values: 1x60}
      - {series: 'embedstream_model_info{job="a",instance="v1",fingerprint="f2"}', values: 1x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: a backfill is old but gaining, whether by age or by lag
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_role_info{job="b",instance="w2",role="worker"}', values: 1x60}
      - {series: 'embedstream_freshness_seconds{job="a",instance="w1"}', values: 9000000-6000x60}
      - {series: 'embedstream_freshness_seconds{job="b",instance="w2"}', values: 0+60x60}
      - {series: 'embedstream_lag_messages{job="b",instance="w2"}', values: 9000000-6000x60}
      - {series: 'embedstream_messages_total{job="b",instance="w2",outcome="embedded"}', values: 0+6000x60}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: a replayed dead letter is old for a moment
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_freshness_seconds{job="a",instance="w1"}', values: 0x57 500000 500060 500120}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples: []

  - name: a server cannot follow its alias
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x60}
      - {series: 'embedstream_switch_failing{job="a",instance="v1"}', values: 0x40 1x20}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EmbedstreamSwitchFailing",job="a"}', value: 1}

  - name: a bulk load and its first fill raise nothing at any time
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x90}
      - {series: 'embedstream_role_info{job="a",instance="s1",role="sink"}', values: 1x90}
      - {series: 'embedstream_ready{job="a",instance="s1"}', values: 1x90}
      - {series: 'embedstream_index_missing{job="a",instance="s1"}', values: 0x20 1x69}
      - {series: 'embedstream_lag_messages{job="a",instance="w1"}', values: 0x19 0+200000x4 1000000-6000x65}
      - {series: 'embedstream_messages_total{job="a",instance="w1",outcome="embedded"}', values: 0x19 0+6000x70}
      - {series: 'embedstream_freshness_seconds{job="a",instance="w1"}', values: 0x19 0+58x70}
    promql_expr_test:
      - expr: &ever_fired count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1d]))
        eval_time: 90m
        exp_samples: []

  - name: an index that is never built
    interval: 5m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x80}
      - {series: 'embedstream_index_missing{job="a",instance="s1"}', values: 1x80}
    promql_expr_test:
      - expr: *firing_where
        eval_time: 370m
        exp_samples:
          - {labels: '{alertname="EmbedstreamIndexMissing",job="a"}', value: 1}

  - name: a server that changes to a model with a smaller budget has not run out of memory
    interval: 1m
    input_series:
      - {series: 'embedstream_role_info{job="a",instance="w1",role="worker"}', values: 1x90}
      - {series: 'embedstream_role_info{job="a",instance="v1",role="server"}', values: 1x90}
      - {series: 'embedstream_ready{job="a",instance="v1"}', values: 1x90}
      - {series: 'embedstream_batch_budget_tokens{job="a",instance="v1"}', values: 768x10 384x79}
      - {series: 'embedstream_model_info{job="a",instance="v1",fingerprint="f1"}', values: 1x10 stale}
      - {series: 'embedstream_model_info{job="a",instance="v1",fingerprint="f2"}', values: _x11 1x79}
    promql_expr_test:
      - expr: *ever_fired
        eval_time: 90m
        exp_samples: []
