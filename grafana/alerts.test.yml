# promtool test rules grafana/alerts.test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: a stall fires; a brief one, and one frozen in a Pushgateway, do not
    interval: 1m
    input_series:
      - series: pipestats_stalled_seconds{instance="stuck", tag="read"}
        values: 0x5 30+60x20
      - series: pipestats_stalled_seconds{instance="brief", tag="read"}
        values: 0x8 10 70 0x20
      - series: pipestats_stalled_seconds{instance="frozen", tag="read"}
        values: 0 90 150x30
    alert_rule_test:
      - {alertname: PipestatsStalled, eval_time: 0m}
      - alertname: PipestatsStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stuck, tag: read}
            exp_annotations:
              description: &step "On that host, as the job's user, run: pipestats report PID"
              summary: >-
                read on stuck has been stuck for 4m 30s.

  - name: one NaN fires, even before the first scrape; an old one does not, even after an outage
    interval: 1m
    input_series:
      - series: pipestats_nonfinite_values_total{instance="early", tag="decode", kind="inf"}
        values: 3x20 stale _x14 3x30
      - series: pipestats_nonfinite_values_total{instance="late", tag="decode", kind="nan"}
        values: 0x14 1x50
      - series: pipestats_nonfinite_values_total{instance="clean", tag="decode", kind="nan"}
        values: 0x60
    alert_rule_test:
      - alertname: PipestatsNonFinite
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: early, tag: decode, kind: inf}
            exp_annotations:
              description: *step
              summary: >-
                decode on early produced inf values.
      - alertname: PipestatsNonFinite
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: late, tag: decode, kind: nan}
            exp_annotations:
              description: *step
              summary: >-
                decode on late produced nan values.
      - {alertname: PipestatsNonFinite, eval_time: 38m}

  - name: NaN after a clean start are critical; a table's ordinary gaps are not
    interval: 1m
    input_series:
      - {series: 'pipestats_elements_total{instance="table", tag="t"}', values: 0+60x30}
      - {series: 'pipestats_nonfinite_values_total{instance="table", tag="t", kind="nan"}', values: 0+900x30}
      - {series: 'pipestats_elements_total{instance="spoilt", tag="t"}', values: 0+60x30}
      - {series: 'pipestats_nonfinite_values_total{instance="spoilt", tag="t", kind="nan"}', values: 0x14 1x15}
    alert_rule_test:
      - {alertname: PipestatsNonFinite, eval_time: 1m}
      - alertname: PipestatsNonFinite
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: spoilt, tag: t, kind: nan}
            exp_annotations:
              description: *step
              summary: >-
                t on spoilt produced nan values.
      - alertname: PipestatsGaps
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, instance: table, tag: t, kind: nan}
            exp_annotations:
              summary: >-
                t on table has had NaN since it began, or for over an hour. In a table they may be
                ordinary gaps.

  - name: a new problem in the data fires, and again when it recurs; another kind does not
    interval: 1m
    input_series:
      - {series: 'pipestats_problems{instance="a", tag="t", kind="schema"}', values: _x5 1x24 2x10}
      - {series: 'pipestats_problems{instance="a", tag="t", kind="padding"}', values: 1+1x40}
    alert_rule_test:
      - {alertname: PipestatsDataChanged, eval_time: 4m}
      - alertname: PipestatsDataChanged
        eval_time: 6m
        exp_alerts: &changed
          - exp_labels: {severity: warning, instance: a, tag: t, kind: schema}
            exp_annotations:
              description: *step
              summary: >-
                t on a has a new problem of the kind schema.
      - {alertname: PipestatsDataChanged, eval_time: 20m}
      - {alertname: PipestatsDataChanged, eval_time: 32m, exp_alerts: *changed}

  - name: a column that turns null fires; steady gaps, a burst and a trickle do not
    interval: 1m
    input_series:
      - {series: 'pipestats_field_values_total{instance="a", tag="t", field="lost"}', values: 0+1000x50}
      - {series: 'pipestats_field_missing_values_total{instance="a", tag="t", field="lost"}', values: 0+20x30 1600+1000x19}
      - {series: 'pipestats_field_values_total{instance="a", tag="t", field="steady"}', values: 0+1000x50}
      - {series: 'pipestats_field_missing_values_total{instance="a", tag="t", field="steady"}', values: 0+800x50}
      - {series: 'pipestats_field_values_total{instance="a", tag="t", field="burst"}', values: 0+1000x50}
      - {series: 'pipestats_field_missing_values_total{instance="a", tag="t", field="burst"}', values: 0x32 1000x17}
      - {series: 'pipestats_field_values_total{instance="a", tag="t", field="rare"}', values: 0+1x50}
      - {series: 'pipestats_field_missing_values_total{instance="a", tag="t", field="rare"}', values: 0x30 1+1x19}
    alert_rule_test:
      - {alertname: PipestatsMissingValuesRose, eval_time: 8m}
      - {alertname: PipestatsMissingValuesRose, eval_time: 29m}
      - alertname: PipestatsMissingValuesRose
        eval_time: 41m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, tag: t, field: lost}
            exp_annotations:
              description: *step
              summary: >-
                In t on a, the share of missing values of "lost" is over 25 points above the hour
                before.

  - name: many new errors fire; few among many, old ones, and a restart without any, do not
    interval: 1m
    input_series:
      - {series: 'pipestats_errors_total{instance="a", tag="read"}', values: 20x19 120x15 0x20}
      - {series: 'pipestats_elements_total{instance="a", tag="read"}', values: 60+0x19 60x15 0x20}
      - {series: 'pipestats_errors_total{instance="rare", tag="read"}', values: 0+1x60}
      - {series: 'pipestats_elements_total{instance="rare", tag="read"}', values: 0+2000x60}
      - {series: 'pipestats_errors_total{instance="once", tag="read"}', values: 0x19 1x40}
      - {series: 'pipestats_elements_total{instance="once", tag="read"}', values: 0+1x60}
    alert_rule_test:
      - alertname: PipestatsErrors
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tag: read}
            exp_annotations:
              description: *step
              summary: >-
                25% of the calls of read on a raise. If the job goes on, it may be dropping elements.
      - {alertname: PipestatsErrors, eval_time: 15m}
      - alertname: PipestatsErrors
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tag: read}
            exp_annotations:
              description: *step
              summary: >-
                100% of the calls of read on a raise. If the job goes on, it may be dropping
                elements.
      - {alertname: PipestatsErrors, eval_time: 38m}

  - name: one error just after the first scrape is no ratio
    interval: 1m
    input_series:
      - {series: 'pipestats_errors_total{instance="a", tag="read"}', values: 0 1}
      - {series: 'pipestats_elements_total{instance="a", tag="read"}', values: 5 10}
    alert_rule_test:
      - {alertname: PipestatsErrors, eval_time: 2m}

  - name: a collapse fires; a halving, an eval loop, a finished job and an idle one do not
    interval: 1m
    input_series:
      - series: pipestats_elements_total{instance="collapsed", tag="train"}
        values: 0+600x40 24060+60x20
      - series: pipestats_elements_total{instance="halved", tag="train"}
        values: 0+600x40 24300+300x20
      - series: pipestats_elements_total{instance="evaluating", tag="train"}
        values: 0+600x40 24000x20
      - series: pipestats_elements_total{instance="evaluating", tag="eval"}
        values: 0x40 600+600x20
      - series: pipestats_elements_total{instance="finished", tag="train"}
        values: 0+600x40 24000x20
      - {series: 'pipestats_elements_total{instance="idle", tag="train"}', values: 0x60}
      - {series: 'pipestats_running{instance="collapsed"}', values: 1x60}
      - {series: 'pipestats_running{instance="halved"}', values: 1x60}
      - {series: 'pipestats_running{instance="evaluating"}', values: 1x60}
      - {series: 'pipestats_running{instance="finished"}', values: 1x40 0x20}
      - {series: 'pipestats_running{instance="idle"}', values: 1x60}
    alert_rule_test:
      - {alertname: PipestatsThroughputCollapsed, eval_time: 42m}
      - alertname: PipestatsThroughputCollapsed
        eval_time: 52m
        exp_alerts:
          - exp_labels: {severity: warning, instance: collapsed}
            exp_annotations:
              description: *step
              summary: >-
                The pipeline on collapsed runs at under a quarter of its rate in the half hour
                before.

  - name: a loop that keeps waiting fires; a slow start, a fed loop and a finished job do not
    interval: 1m
    input_series:
      - {series: 'pipestats_loop_wait_ratio{instance="starved", tag="train"}', values: 0.6x30}
      - {series: 'pipestats_elements_total{instance="starved", tag="train"}', values: 0+60x30}
      - {series: 'pipestats_bottleneck{instance="starved", tag="train"}', values: 0x30}
      - {series: 'pipestats_bottleneck{instance="starved", tag="decode"}', values: 1x30}
      - {series: 'pipestats_loop_wait_ratio{instance="cold", tag="train"}', values: 0.9x5 0x25}
      - {series: 'pipestats_elements_total{instance="cold", tag="train"}', values: 0+60x30}
      - {series: 'pipestats_loop_wait_ratio{instance="fed", tag="train"}', values: 0.1x30}
      - {series: 'pipestats_elements_total{instance="fed", tag="train"}', values: 0+60x30}
      - {series: 'pipestats_loop_wait_ratio{instance="finished", tag="train"}', values: 0.6x30}
      - {series: 'pipestats_elements_total{instance="finished", tag="train"}', values: 0 60x30}
      - {series: 'pipestats_bottleneck{instance="finished", tag="read"}', values: 1x30}
    alert_rule_test:
      - {alertname: PipestatsInputBound, eval_time: 8m}
      - alertname: PipestatsInputBound
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, instance: starved, tag: train}
            exp_annotations:
              description: *step
              summary: >-
                The loop over train on starved waits for data 60% of the time. The bottleneck is
                decode.

  - name: a rank that waits more or runs slower fires; ranks that all wait, or a lone one, do not
    interval: 1m
    input_series:
      - {series: 'pipestats_loop_wait_ratio{job="step", instance="a", tag="t"}', values: 0.02x20}
      - {series: 'pipestats_loop_wait_ratio{job="step", instance="b", tag="t"}', values: 0.2x20}
      - {series: 'pipestats_elements_total{job="step", instance="a", tag="t"}', values: 0+60x20}
      - {series: 'pipestats_elements_total{job="step", instance="b", tag="t"}', values: 0+60x20}
      - {series: 'pipestats_loop_wait_ratio{job="free", instance="c", rank="0", tag="t"}', values: 0x20}
      - {series: 'pipestats_loop_wait_ratio{job="free", instance="c", rank="1", tag="t"}', values: 0x20}
      - {series: 'pipestats_elements_total{job="free", instance="c", rank="0", tag="t"}', values: 0+60x20}
      - {series: 'pipestats_elements_total{job="free", instance="c", rank="1", tag="t"}', values: 0+27x20}
      - {series: 'pipestats_loop_wait_ratio{job="replicas", instance="g", tag="t"}', values: 0.1x20}
      - {series: 'pipestats_loop_wait_ratio{job="replicas", instance="h", tag="t"}', values: 0x20}
      - {series: 'pipestats_elements_total{job="replicas", instance="g", tag="t"}', values: 0+10x20}
      - {series: 'pipestats_elements_total{job="replicas", instance="h", tag="t"}', values: 0+60x20}
      - {series: 'pipestats_backlog{job="replicas", instance="g", tag="recv"}', values: 0x20}
      - {series: 'pipestats_loop_wait_ratio{job="even", instance="d", tag="t"}', values: 0.7x20}
      - {series: 'pipestats_loop_wait_ratio{job="even", instance="e", tag="t"}', values: 0.8x20}
      - {series: 'pipestats_elements_total{job="even", instance="d", tag="t"}', values: 0+60x20}
      - {series: 'pipestats_elements_total{job="even", instance="e", tag="t"}', values: 0+50x20}
      - {series: 'pipestats_loop_wait_ratio{job="step", pipeline="lone", instance="f", tag="t"}', values: 0.9x20}
      - {series: 'pipestats_elements_total{job="step", pipeline="lone", instance="f", tag="t"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: PipestatsStragglingRank, eval_time: 5m}
      - alertname: PipestatsStragglingRank
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: step, instance: b, tag: t}
            exp_annotations:
              description: *step
              summary: b gets t more slowly than the other ranks of its job.
          - exp_labels: {severity: warning, job: free, instance: c, rank: "1", tag: t}
            exp_annotations:
              description: *step
              summary: c (rank 1) gets t more slowly than the other ranks of its job.

  - name: a failed job, a silent one and a late one fire; a running, finished or one-off one doesn't
    interval: 1m
    input_series:
      - {series: 'pipestats_outcome{job="crash", instance="a", outcome="failed"}', values: 0x5 1x60}
      - {series: 'pipestats_sent_timestamp_seconds{job="killed", instance="a"}', values: 0+60x5 300x60}
      - {series: 'pipestats_running{job="killed", instance="a"}', values: 1x66}
      - {series: 'pipestats_process_id{job="killed", instance="a"}', values: 4012345x66}
      - {series: 'pipestats_sent_timestamp_seconds{job="long", instance="a"}', values: 0+60x66}
      - {series: 'pipestats_running{job="long", instance="a"}', values: 1x66}
      - {series: 'pipestats_sent_timestamp_seconds{job="once", instance="a"}', values: 0x66}
      - {series: 'pipestats_running{job="once", instance="a"}', values: 0x66}
      - {series: 'pipestats_last_success_timestamp_seconds{job="once"}', values: 0x66}
      - {series: 'pipestats_last_success_timestamp_seconds{job="late"}', values: 0x9 600x9 1200x46}
    alert_rule_test:
      - {alertname: PipestatsJobFailed, eval_time: 4m}
      - alertname: PipestatsJobFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: crash, instance: a, outcome: failed}
            exp_annotations:
              summary: The last run of crash on a ended with an exception.
              description: >-
                The job's log has the traceback. To name the element, run it again under:
                pipestats run --check
      - {alertname: PipestatsJobSilent, eval_time: 14m}
      - alertname: PipestatsJobSilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: killed, instance: a}
            exp_annotations:
              summary: killed on a has sent nothing for 15m 0s, and didn't end. It may have been killed.
              description: "On that host, as the job's user, run: pipestats report 4012345"
      - {alertname: PipestatsJobOverdue, eval_time: 44m}
      - alertname: PipestatsJobOverdue
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: late}
            exp_annotations:
              summary: late last succeeded 30m 0s ago, which is far longer than is usual for it.
              description: Check that its scheduler still starts it.

  - name: a backlog that keeps growing fires and names the handler; a burst does not
    interval: 1m
    input_series:
      - {series: 'pipestats_backlog{instance="a", tag="recv"}', values: 0+100x30}
      - {series: 'pipestats_problems{instance="a", tag="recv", kind="backlog"}', values: 1x30}
      - {series: 'pipestats_loop_bottleneck{instance="a", tag="handle"}', values: 1x30}
      - {series: 'pipestats_backlog{instance="burst", tag="recv"}', values: 0x5 0+900x4 3600-200x18}
      - {series: 'pipestats_problems{instance="burst", tag="recv", kind="backlog"}', values: _x6 1x5 stale}
    alert_rule_test:
      - alertname: PipestatsBacklogGrowing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tag: recv}
            exp_annotations:
              summary: The work waiting for recv on a keeps growing, and is at 2k. The time goes into handle.
              description: *step

  - name: a job that rests at times is late only after more than its longest rest
    interval: 1m
    input_series:
      - series: pipestats_last_success_timestamp_seconds{job="node", pipeline="shop"}
        values: 0x9 600x9 1200x9 1800x9 2400x59 6000x9 6600x9 7200x9 7800x9 8400x99
    alert_rule_test:
      - {alertname: PipestatsJobOverdue, eval_time: 199m}
      - alertname: PipestatsJobOverdue
        eval_time: 220m
        exp_alerts:
          - exp_labels: {severity: warning, job: node, pipeline: shop}
            exp_annotations:
              summary: shop last succeeded 1h 20m 0s ago, which is far longer than is usual for it.
              description: Check that its scheduler still starts it.

  - name: a job that has ended has no process to ask
    interval: 1m
    input_series:
      - {series: 'pipestats_nonfinite_values_total{instance="a", tag="t", kind="inf"}', values: 3x5}
      - {series: 'pipestats_running{instance="a"}', values: 0x5}
    alert_rule_test:
      - alertname: PipestatsNonFinite
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, tag: t, kind: inf}
            exp_annotations:
              summary: t on a produced inf values.
              description: >-
                The job has ended. To name the element, run it again under: pipestats run --check
