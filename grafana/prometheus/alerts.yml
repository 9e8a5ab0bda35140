# A counter follows its partition from worker to worker. `max without (instance)` joins the workers' series into one,
# and the increase is taken of that, since each series alone covers only a part of the window.
groups:
  - name: tideturn
    rules:
      - record: pipeline:tideturn_rows:increase10m
        expr: sum by (pipeline) (increase(max without (instance) (tideturn_rows_total)[10m:30s]))
      - record: pipeline:tideturn_scored_rows:increase10m
        expr: sum by (pipeline) (increase(max without (instance) (tideturn_scored_rows_total)[10m:30s]))
      - record: pipeline:tideturn_joined_labels:increase10m
        expr: sum by (pipeline) (increase(max without (instance) (tideturn_join_outcomes_total{outcome="joined"})[10m:30s]))
      - record: pipeline_class:tideturn_class_rows:increase1h
        expr: sum by (pipeline, class) (increase(max without (instance) (tideturn_class_rows_total)[1h:30s]))
      - record: pipeline_class:tideturn_class_correct_rows:increase1h
        expr: sum by (pipeline, class) (increase(max without (instance) (tideturn_class_correct_rows_total)[1h:30s]))
      - record: pipeline:tideturn_lag_records:sum
        expr: sum by (pipeline) (max without (instance) (tideturn_lag_records))

      - alert: TideturnWorseThanBaseline
        expr: |
          (
            max by (pipeline) (sum by (pipeline, baseline) (increase(max without (instance) (tideturn_baseline_correct_rows_total)[10m:30s])))
              - sum by (pipeline) (increase(max without (instance) (tideturn_correct_rows_total)[10m:30s]))
              > 0.02 * pipeline:tideturn_scored_rows:increase10m
            or
            sum by (pipeline) (increase(max without (instance) (tideturn_absolute_error_total)[10m:30s]))
              > 1.1 * min by (pipeline) (sum by (pipeline, baseline) (increase(max without (instance) (tideturn_baseline_absolute_error_total)[10m:30s])))
          )
          and pipeline:tideturn_scored_rows:increase10m >= 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} predicts worse than a rule that needs no features"

      - alert: TideturnRareClassRecallCollapsed
        expr: |
          pipeline_class:tideturn_class_correct_rows:increase1h / (pipeline_class:tideturn_class_rows:increase1h >= 10)
            < 0.5 * sum_over_time(pipeline_class:tideturn_class_correct_rows:increase1h[1d] offset 1h)
              / sum_over_time(pipeline_class:tideturn_class_rows:increase1h[1d] offset 1h)
          and
          pipeline_class:tideturn_class_rows:increase1h
            < on (pipeline) group_left () 0.2 * sum by (pipeline) (pipeline_class:tideturn_class_rows:increase1h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} finds the class {{ $labels.class }} under half as often as it did"

      - alert: TideturnConceptChanged
        expr: sum by (pipeline) (increase(max without (instance) (tideturn_changes_total{kind=~"shift|drift"})[5m:30s])) > 0
        labels: {severity: info}
        annotations:
          summary: "The concept of {{ $labels.pipeline }} has changed"

      - alert: TideturnLagGrowing
        expr: pipeline:tideturn_lag_records:sum > 1000 and deriv(pipeline:tideturn_lag_records:sum[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is falling behind its input"

      - alert: TideturnRejections
        expr: |
          sum by (pipeline, reason) (increase(max without (instance) (tideturn_rejected_rows_total)[10m:30s]))
            > on (pipeline) group_left () 0.01 * pipeline:tideturn_rows:increase10m
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} rejects over 1% of its records as {{ $labels.reason }}"

      - alert: TideturnLabelsStopped
        # With a default label, rows are scored though no label comes. So joined labels count first, if there are any.
        expr: |
          (pipeline:tideturn_joined_labels:increase10m or pipeline:tideturn_scored_rows:increase10m) == 0
          and max_over_time((pipeline:tideturn_joined_labels:increase10m or pipeline:tideturn_scored_rows:increase10m)[1d:5m]) >= 10
          and pipeline:tideturn_rows:increase10m > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} still gets rows, but no labels"

      - alert: TideturnLabelsNotJoining
        expr: |
          sum by (pipeline) (increase(max without (instance) (tideturn_early_labels_total)[10m:30s]))
            > 2 * pipeline:tideturn_joined_labels:increase10m
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most labels of {{ $labels.pipeline }} match no row"

      - alert: TideturnNoRecentSnapshot
        expr: max by (pipeline) (time() - tideturn_checkpoint_timestamp_seconds > 900 and tideturn_unsaved_records > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} has taken no checkpoint for a long time, so a recovery would be slow"

      - alert: TideturnPipelineDown
        expr: |
          min by (pipeline) (tideturn_healthy) == 0
          or max by (pipeline) (min_over_time(tideturn_recovering[10m])) == 1
          or max by (pipeline) (last_over_time(tideturn_rows_total[1h])) unless max by (pipeline) (tideturn_rows_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has stopped, is stuck, or has no worker"

      # The alert above forgets a pipeline an hour after its last series. This one does not.
      - alert: TideturnNoWorkers
        expr: absent(tideturn_healthy)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No tideturn worker is being scraped"
