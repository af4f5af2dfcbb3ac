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
            {{ $labels.tag }} on {{ $labels.instance }} has been stuck for
            {{ $value | humanizeDuration }}.
          description: &step >-
            {{ if printf "pipestats_running{job=%q, pipeline=%q, instance=%q, rank=%q} == 0"
            $labels.job $labels.pipeline $labels.instance $labels.rank | query -}}
            The job has ended. To name the element, run it again under: pipestats run --check
            {{- else }}On that host, as the job's user, run: pipestats report
            {{ with printf "pipestats_process_id{job=%q, pipeline=%q, instance=%q, rank=%q}"
            $labels.job $labels.pipeline $labels.instance $labels.rank | query -}}
            {{ . | first | value | printf "%.0f" }}{{ else }}PID{{ end }}{{ end }}

      - alert: PipestatsJobFailed
        expr: pipestats_outcome{outcome="failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: >-
            The last run of {{ or $labels.pipeline $labels.job }} on {{ $labels.instance }} ended
            with an exception.
          description: >-
            The job's log has the traceback. To name the element, run it again under:
            pipestats run --check

      # A job that is killed can't say so. Its last push or textfile stays, and grows old.
      - record: pipestats:silent
        expr: time() - pipestats_sent_timestamp_seconds > 600 and pipestats_running == 1
      - alert: PipestatsJobSilent
        expr: pipestats:silent
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ or $labels.pipeline $labels.job }} on {{ $labels.instance }} has sent nothing for
            {{ $value | humanizeDuration }}, and didn't end. It may have been killed.
          description: *step

      # A job's own record tells how often it runs, so one that ran once or twice is never late.
      - record: pipestats:last_success
        expr: max by (job, pipeline) (pipestats_last_success_timestamp_seconds)
      # One that rests at night or at weekends must also outlast its longest rest.
      - record: pipestats:success_interval
        expr: pipestats:last_success - pipestats:last_success offset 5m > 0
      - alert: PipestatsJobOverdue
        expr: >-
          time() - pipestats:last_success
          > 2.5 * (pipestats:last_success - min_over_time(pipestats:last_success[14d]))
            / (changes(pipestats:last_success[14d]) >= 2)
          unless time() - pipestats:last_success
            < 1.25 * max_over_time(pipestats:success_interval[14d])
          unless on (job, pipeline) (pipestats_outcome{outcome="failed"} == 1 or pipestats:silent)
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.pipeline $labels.job }} last succeeded {{ $value | humanizeDuration }}
            ago, which is far longer than is usual for it.
          description: Check that its scheduler still starts it.

      # Peaks are compared, since work that comes in bursts makes a backlog fall in between.
      - alert: PipestatsBacklogGrowing
        expr: >-
          pipestats_backlog
          and max_over_time(pipestats_backlog[3m])
            > max_over_time(pipestats_backlog[3m] offset 3m) + 2
          and ignoring (kind) last_over_time(pipestats_problems{kind="backlog"}[3m])
          unless ignoring (tag, verdict) pipestats_verdict{verdict="stalled"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The work waiting for {{ $labels.tag }} on {{ $labels.instance }} keeps growing, and is
            at {{ $value | humanize }}.
            {{- range printf "pipestats_loop_bottleneck{job=%q, pipeline=%q, instance=%q, rank=%q}"
            $labels.job $labels.pipeline $labels.instance $labels.rank | query }} The time goes into
            {{ .Labels.tag }}.{{ end }}
          description: *step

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
          description: *step

      - alert: PipestatsGaps
        expr: pipestats:gaps:new10m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} has had NaN since it began, or for over an
            hour. In a table they may be ordinary gaps.

      # A problem has no series until it shows, so the second half finds its first time.
      - record: pipestats:problems:new10m
        expr: >-
          delta(pipestats_problems[10m]) > 0
          or (pipestats_problems unless last_over_time(pipestats_problems[1h] offset 10m))
      - record: pipestats:missing_share:rise10m
        expr: >-
          increase(pipestats_field_missing_values_total[10m])
            / (increase(pipestats_field_values_total[10m]) >= 100)
          - increase(pipestats_field_missing_values_total[1h] offset 10m)
            / (increase(pipestats_field_values_total[1h] offset 10m) >= 100)

      # Missing values wait five minutes, in case they turn out to be for the next alert.
      - alert: PipestatsDataChanged
        expr: >-
          pipestats:problems:new10m{kind=~"schema|shape|range|expectation"}
          or (pipestats:problems:new10m{kind="nulls"} and pipestats_problems offset 5m
              unless ignoring (kind, field) max_over_time(pipestats:missing_share:rise10m[1h]) > 0.25)
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.tag }} on {{ $labels.instance }} has a new problem of the kind
            {{ $labels.kind }}.
          description: *step

      - alert: PipestatsMissingValuesRose
        expr: pipestats:missing_share:rise10m > 0.25
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            In {{ $labels.tag }} on {{ $labels.instance }}, the share of missing values of
            "{{ $labels.field }}" is over 25 points above the hour before.
          description: *step

      # The second halves are for what came before the first scrape.
      - record: pipestats:errors:new10m
        expr: >-
          increase(pipestats_errors_total[10m]) > 0
          or (pipestats_errors_total > 0
              unless last_over_time(pipestats_errors_total[1h] offset 10m))
      - record: pipestats:elements_beside_errors:new10m
        expr: >-
          ((pipestats_elements_total unless last_over_time(pipestats_elements_total[1h] offset 10m))
            or increase(pipestats_elements_total[10m]))
          and pipestats:errors:new10m
      # One error is no ratio. increase() makes a little more than 1 of it, or 2 in a young series.
      - alert: PipestatsErrors
        expr: >-
          (pipestats:errors:new10m > 1.5 and pipestats_errors_total > 1)
          / (pipestats:errors:new10m + pipestats:elements_beside_errors:new10m) > 0.01
          unless ignoring (tag, outcome) pipestats_outcome{outcome="failed"} == 1
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the calls of {{ $labels.tag }} on
            {{ $labels.instance }} raise. If the job goes on, it may be dropping elements.
          description: *step

      # Over all stages together, since one alone rests in health too, as training's does in eval.
      - alert: PipestatsThroughputCollapsed
        expr: >-
          sum without (tag) (rate(pipestats_elements_total[5m]))
          / sum without (tag) (rate(pipestats_elements_total[30m] offset 5m)) < 0.25
          and pipestats_running == 1
          unless time() - pipestats_sent_timestamp_seconds > 240
          unless ignoring (verdict) pipestats_verdict{verdict=~"idle|stalled"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The pipeline on {{ $labels.instance }} runs at under a quarter of its rate in the
            half hour before.
          description: *step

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
          description: *step

      # Ranks that keep step have the same rate, and differ in their wait. Others differ in rate.
      # A service's replicas are left out, since each one's rate is that of its own arrivals.
      - alert: PipestatsStragglingRank
        expr: >-
          (pipestats:loop_wait_ratio:avg5m > pipestats:peers_wait_ratio:avg5m + 0.15
            or pipestats:loop_elements:rate5m < pipestats:peers_elements:rate5m * 0.5)
          unless ignoring (tag) pipestats_backlog
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }}{{ with $labels.rank }} (rank {{ . }}){{ end }} gets
            {{ $labels.tag }} more slowly than the other ranks of its job.
          description: *step
