# Scrape each pipeline as a separate job. docs/operating.md says how to respond to each alert.
groups:
  - name: embedstream
    rules:
      # A worker, a sink and a server export the same metrics, and one role must not hide another's failure. Under
      # `up`, those metrics have the label `role`. These rules give the label to the metrics of a separate process too.
      - record: instance:embedstream_single_role:info
        # A process of 0.1.0 reports no role, and its label stays empty.
        expr: |
          max by (job, instance, role) (embedstream_role_info)
            and on (job, instance) count by (job, instance) (embedstream_role_info) == 1
          or group by (job, instance) (embedstream_ready) unless on (job, instance) embedstream_role_info

      - record: role:embedstream_lag_messages:max
        expr: |
          max by (job, stream, role) (
            embedstream_lag_messages{role!=""}
            or embedstream_lag_messages{role=""}
              * on (job, instance) group_left (role) instance:embedstream_single_role:info
          )

      - record: role:embedstream_messages:rate5m
        expr: |
          sum by (job, stream, role) (
            rate(embedstream_messages_total{role!=""}[5m])
            or rate(embedstream_messages_total{role=""}[5m])
              * on (job, instance) group_left (role) instance:embedstream_single_role:info
          )

      # The history of this series says which roles a job is expected to have.
      - record: role:embedstream_processes:count
        expr: count by (job, role, scales_to_zero) (embedstream_role_info)

      - record: instance:embedstream_worker_fingerprint:info
        expr: |
          group by (job, instance, fingerprint) (embedstream_model_info)
            unless on (job, instance) instance:embedstream_single_role:info{role="server"}

      # Fires if a job has lost all its workers, or if no job has had a worker. A job whose targets have the
      # label scales_to_zero="true" needs workers only while input waits.
      - alert: EmbedstreamAbsent
        expr: |
          group by (job) (last_over_time(role:embedstream_processes:count{role="worker"}[14d]))
            unless on (job) role:embedstream_processes:count{role="worker"}
            unless on (job) (
              last_over_time(role:embedstream_processes:count{scales_to_zero="true"}[14d])
                unless on (job) embedstream_freshness_seconds > 60
            )
          or absent(
            last_over_time(role:embedstream_processes:count{role="worker"}[14d])
            or last_over_time(role:embedstream_processes:count{scales_to_zero="true"}[14d])
            or instance:embedstream_single_role:info{role=""}
          )
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No worker{{ with $labels.job }} of {{ . }}{{ end }} is being scraped."}

      - alert: EmbedstreamSinkAbsent
        expr: |
          group by (job) (last_over_time(role:embedstream_processes:count{role="sink"}[14d]))
            unless on (job) role:embedstream_processes:count{role="sink"}
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No sink of {{ $labels.job }} is being scraped, so the store is not updated."}

      - alert: EmbedstreamServerAbsent
        expr: |
          group by (job) (last_over_time(role:embedstream_processes:count{role="server"}[14d]))
            unless on (job) role:embedstream_processes:count{role="server"}
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No server of {{ $labels.job }} is being scraped, so searches fail."}

      - alert: EmbedstreamStalled
        expr: role:embedstream_lag_messages:max > 0 and role:embedstream_messages:rate5m == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            The {{ or $labels.role "process" }} of {{ or $labels.stream $labels.job }} has messages waiting and commits nothing.

      # During a backfill the oldest change is old, but either its age or the lag is falling.
      - alert: EmbedstreamStale
        expr: |
          max by (job, stream) (embedstream_freshness_seconds) > 300
            >= max by (job, stream) (embedstream_freshness_seconds offset 5m)
          unless
            sum by (job, stream) (role:embedstream_lag_messages:max)
              < sum by (job, stream) (role:embedstream_lag_messages:max offset 5m)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A change to {{ or $labels.stream $labels.job }} has waited {{ humanizeDuration $value }} to be stored."}

      - alert: EmbedstreamInputLost
        expr: sum by (job, stream) (increase(embedstream_lost_input_total[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: "The broker removed messages before {{ or $labels.stream $labels.job }} had processed them."}

      - alert: EmbedstreamMixedModels
        # Fires if no fingerprint is common to all workers. We do not simply count fingerprints, because one
        # process can report two fingerprints while its server changes models.
        expr: |
          max by (job) (count by (job, fingerprint) (instance:embedstream_worker_fingerprint:info))
            < count by (job) (group by (job, instance) (instance:embedstream_worker_fingerprint:info))
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job }} has workers with different model fingerprints, whose vectors cannot be compared."}

      - alert: EmbedstreamNotReady
        expr: embedstream_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is waiting for its model, its broker or its store."}

      # A first fill goes without the index for at most an hour, and a large build can take a few more.
      - alert: EmbedstreamIndexMissing
        expr: max by (job, stream) (embedstream_index_missing) == 1
        for: 6h
        labels: {severity: warning}
        annotations: {summary: "The store of {{ or $labels.stream $labels.job }} has no vector index, so each search reads every vector."}

      - alert: EmbedstreamSwitchFailing
        expr: embedstream_switch_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot follow its alias, and still searches the previous collection."}

      - alert: EmbedstreamRestarting
        expr: |
          changes(process_start_time_seconds[30m]) > 2
          and on (job, instance) count_over_time(embedstream_ready[30m])
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps restarting."}

      - alert: EmbedstreamFallingBehind
        expr: |
          role:embedstream_lag_messages:max > 300 * (role:embedstream_messages:rate5m > 0)
          and role:embedstream_lag_messages:max >= role:embedstream_lag_messages:max offset 15m
        for: 30m # For 15 minutes after a bulk load, even a shrinking lag is higher than it was before the load.
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ or $labels.role "process" }} of {{ or $labels.stream $labels.job }} is over five minutes behind, and is not catching up.

      - alert: EmbedstreamDeadLetters
        expr: |
          sum by (job, stream, reason) (rate(embedstream_dead_letters_total[10m]))
            > on (job, stream) group_left ()
              0.01 * sum by (job, stream) (avg_over_time(role:embedstream_messages:rate5m{role=~"worker|"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of the input of {{ or $labels.stream $labels.job }} is dead-lettered as {{ $labels.reason }}."}

      - alert: EmbedstreamBrokerErrors
        expr: sum by (job, stream) (increase(embedstream_broker_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ or $labels.stream $labels.job }} keeps retrying after broker errors."}

      - alert: EmbedstreamRebalancing
        expr: max by (job, stream) (increase(embedstream_rebalances_total[15m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The consumer group of {{ or $labels.stream $labels.job }} keeps rebalancing."}

      - alert: EmbedstreamSafePath
        expr: embedstream_safe_path == 1
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} computed too many bad vectors, and has switched to its slower, safe path."}

      - alert: EmbedstreamRescues
        expr: sum by (job, instance, rung) (increase(embedstream_guard_rescues_total[30m])) > 0
        labels: {severity: info}
        annotations: {summary: "{{ $labels.instance }} computed bad vectors, and fixed them by retrying ({{ $labels.rung }})."}

      - alert: EmbedstreamOutOfMemory
        # Each model has its own budget, so a change of models does not count.
        expr: |
          embedstream_batch_budget_tokens > 0 < max_over_time(embedstream_batch_budget_tokens[1h])
            unless on (job, instance) count by (job, instance) (last_over_time(embedstream_model_info[1h])) > 1
        for: 2m # The new model has its budget while it warms up, before it is in use.
        labels: {severity: info}
        annotations: {summary: "{{ $labels.instance }} ran out of memory, and lowered its limit on tokens per batch."}

      - alert: EmbedstreamTruncating
        expr: |
          sum by (job, stream) (rate(embedstream_truncations_total[30m]))
            > 0.1 * sum by (job, stream) (rate(embedstream_messages_total{outcome="embedded"}[30m]))
        for: 30m
        labels: {severity: info}
        annotations: {summary: "{{ or $labels.stream $labels.job }} truncates more than 10% of its texts."}
