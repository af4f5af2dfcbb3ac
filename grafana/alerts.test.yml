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
              summary: >-
                read on stuck has been stuck in one call for 4m 30s. pipestats.report() or a
                Watchdog gives the element and the stack.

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
              summary: >-
                decode on early produced inf values. pipestats.report() names the first element
                and the stage that made them.
      - alertname: PipestatsNonFinite
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: late, tag: decode, kind: nan}
            exp_annotations:
              summary: >-
                decode on late produced nan values. pipestats.report() names the first element
                and the stage that made them.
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
              summary: >-
                t on spoilt produced nan values. pipestats.report() names the first element and the
                stage that made them.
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
              summary: >-
                t on a has a new problem of the kind schema. pipestats.report() names the field and
                the first element.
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
              summary: >-
                In t on a, the share of missing values of "lost" is over 25 points above the hour
                before.

  - name: new errors fire; old ones, and a restart without any, do not
    interval: 1m
    input_series:
      - series: pipestats_errors_total{instance="a", tag="read"}
        values: 2x19 3x15 0x20
      - series: pipestats_errors_total{instance="clean", tag="read"}
        values: 0x60
    alert_rule_test:
      - alertname: PipestatsErrors
        eval_time: 1m
        exp_alerts: &errors
          - exp_labels: {severity: warning, instance: a, tag: read}
            exp_annotations:
              summary: read on a raised exceptions. If the job goes on, it may be dropping elements.
      - {alertname: PipestatsErrors, eval_time: 15m}
      - {alertname: PipestatsErrors, eval_time: 21m, exp_alerts: *errors}
      - {alertname: PipestatsErrors, eval_time: 38m}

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
              summary: b gets t more slowly than the other ranks of its job.
          - exp_labels: {severity: warning, job: free, instance: c, rank: "1", tag: t}
            exp_annotations:
              summary: c (rank 1) gets t more slowly than the other ranks of its job.
