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
      - alert: PipestatsNonFinite
        expr: >-
          increase(pipestats_nonfinite_values_total[10m]) > 0
          or (pipestats_nonfinite_values_total > 0
              unless last_over_time(pipestats_nonfinite_values_total[1h] offset 10m))
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} produced {{ $labels.kind }} values.
            pipestats.report() names the first element and the stage that made them.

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
