groups:
  - name: pipestats
    rules:
      # Of each loop that is moving. A Pushgateway repeats a finished job's gauges for ever.
      - record: pipestats:loop_wait_ratio:avg5m
        expr: >-
          avg_over_time(pipestats_loop_wait_ratio[5m])
          and rate(pipestats_elements_total[5m]) > 0
      - record: pipestats:loop_elements:rate5m
        expr: rate(pipestats_elements_total[5m]) and pipestats:loop_wait_ratio:avg5m
      # For each loop, the mean of its peers without it: with two ranks, that is the other one.
      - record: pipestats:peers_wait_ratio:avg5m
        expr: >-
          (sum by (job, pipeline, tag) (pipestats:loop_wait_ratio:avg5m)
            - on (job, pipeline, tag) group_right pipestats:loop_wait_ratio:avg5m)
          / on (job, pipeline, tag) group_left ()
          (count by (job, pipeline, tag) (pipestats:loop_wait_ratio:avg5m) - 1 > 0)
      - record: pipestats:peers_elements:rate5m
        expr: >-
          (sum by (job, pipeline, tag) (pipestats:loop_elements:rate5m)
            - on (job, pipeline, tag) group_right pipestats:loop_elements:rate5m)
          / on (job, pipeline, tag) group_left ()
          (count by (job, pipeline, tag) (pipestats:loop_elements:rate5m) - 1 > 0)

      # A real stall's age rises with every scrape or push; one that a dead job left does not.
      - alert: PipestatsStalled
        expr: pipestats_stalled_seconds > 60 and changes(pipestats_stalled_seconds[5m]) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} has been stuck in one call for
            {{ $value | humanizeDuration }}. pipestats.report() or a Watchdog gives the element
            and the stack.

      # The second half is for values that came before the first scrape, which increase() misses.
      - record: pipestats:nonfinite_values:new10m
        expr: >-
          increase(pipestats_nonfinite_values_total[10m]) > 0
          or (pipestats_nonfinite_values_total > 0
              unless last_over_time(pipestats_nonfinite_values_total[1h] offset 10m))
      - record: pipestats:elements_without_nan
        expr: >-
          pipestats_elements_total
          and ignoring (kind) pipestats_nonfinite_values_total{kind="nan"} == 0
      # A table marks its gaps with NaN. They are a change only in a stage that was free of them.
      - record: pipestats:gaps:new10m
        expr: >-
          pipestats:nonfinite_values:new10m{kind="nan"}
          and ignoring (kind) pipestats_elements_total
          unless ignoring (kind) max_over_time(pipestats:elements_without_nan[1h]) >= 100

      - alert: PipestatsNonFinite
        expr: pipestats:nonfinite_values:new10m unless pipestats:gaps:new10m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} produced {{ $labels.kind }} values.
            pipestats.report() names the first element and the stage that made them.

      - alert: PipestatsGaps
        expr: pipestats:gaps:new10m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} has had NaN since it began, or for over an
            hour. In a table they may be ordinary gaps.

      # A problem has no series until it shows, so the second half finds its first time.
      - alert: PipestatsDataChanged
        expr: >-
          delta(pipestats_problems{kind=~"schema|shape|range|nulls|expectation"}[10m]) > 0
          or (pipestats_problems{kind=~"schema|shape|range|nulls|expectation"}
              unless last_over_time(pipestats_problems[1h] offset 10m))
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} has a new problem of the kind
            {{ $labels.kind }}. pipestats.report() names the field and the first element.

      - alert: PipestatsMissingValuesRose
        expr: >-
          increase(pipestats_field_missing_values_total[10m])
            / (increase(pipestats_field_values_total[10m]) >= 100)
          - increase(pipestats_field_missing_values_total[1h] offset 10m)
            / (increase(pipestats_field_values_total[1h] offset 10m) >= 100)
          > 0.25
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            In {{ $labels.tag }} on {{ $labels.instance }}, the share of missing values of
            "{{ $labels.field }}" is over 25 points above the hour before.

      - alert: PipestatsErrors
        expr: >-
          increase(pipestats_errors_total[10m]) > 0
          or (pipestats_errors_total > 0
              unless last_over_time(pipestats_errors_total[1h] offset 10m))
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} raised exceptions. If the job goes on,
            it may be dropping elements.

      # Over all stages together, since one alone rests in health too, as training's does in eval.
      - alert: PipestatsThroughputCollapsed
        expr: >-
          sum without (tag) (rate(pipestats_elements_total[5m]))
          / sum without (tag) (rate(pipestats_elements_total[30m] offset 5m)) < 0.25
          and pipestats_running == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The pipeline on {{ $labels.instance }} runs at under a quarter of its rate in the
            half hour before.

      - alert: PipestatsInputBound
        expr: pipestats:loop_wait_ratio:avg5m >= 0.2
        for: 15m
        labels:
          severity: info
        annotations:
          summary: >-
            The loop over {{ $labels.tag }} on {{ $labels.instance }} waits for data
            {{ $value | humanizePercentage }} of the time.
            {{- range printf "pipestats_bottleneck{job=%q, pipeline=%q, instance=%q, rank=%q} == 1"
            $labels.job $labels.pipeline $labels.instance $labels.rank | query }} The bottleneck is
            {{ .Labels.tag }}.{{ end }}

      # Ranks that keep step have the same rate, and differ in their wait. Others differ in rate.
      - alert: PipestatsStragglingRank
        expr: >-
          pipestats:loop_wait_ratio:avg5m > pipestats:peers_wait_ratio:avg5m + 0.15
          or pipestats:loop_elements:rate5m < pipestats:peers_elements:rate5m * 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }}{{ with $labels.rank }} (rank {{ . }}){{ end }} gets
            {{ $labels.tag }} more slowly than the other ranks of its job.
