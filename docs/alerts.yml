# Example Prometheus rules. docs/runbook.md says what to do about each.
groups:
  - name: unavez
    rules:
      - alert: UnavezKeyUnknown
        # A reconciler needs the timeout and the grace period, 7 minutes by default, before it can free a key.
        # An age counts from the first request, which may be days ago, so `for` gives an old key that time too.
        expr: max by (job) (unavez_oldest_unknown_key_age_seconds >= 0) > 480
        for: 8m
        labels: { severity: page }
        annotations:
          summary: A payment is unknown, and has not been settled in the time that a reconciler needs
      - alert: UnavezKeyPaused
        # Only its caller's retry resumes such a key. `for` leaves time for that retry after a verdict on an old key.
        expr: max by (job) (unavez_oldest_paused_key_age_seconds{resumed_by="retry"} >= 0) > 900
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: An operation has been half done for more than 30 minutes, and its caller has not finished it
      - alert: UnavezResumeOverdue
        expr: max by (job, operation, version) (unavez_operation_delay_seconds) > 900
        labels: { severity: ticket }
        annotations:
          summary: A key of {{ $labels.operation }}, version {{ $labels.version }}, has been due for 15 minutes, and no process has resumed it
      - alert: UnavezOperationKeepsFailing
        expr: max by (job) (unavez_held_keys{cause="keeps-failing"}) > 0
        labels: { severity: page }
        annotations:
          summary: A defined operation has failed so often that the background has stopped trying
      - alert: UnavezNotCancellable
        expr: max by (job) (unavez_held_keys{cause="not-cancellable"}) > 0
        labels: { severity: page }
        annotations:
          summary: An operation cancelled itself past its point of no return, and nothing was undone
      - alert: UnavezStepsChanged
        # The counter tells at once, and the gauge for as long as a key is held.
        expr: >-
          sum by (job) (increase(unavez_faults_total{source="steps"}[15m])) > 0
          or max by (job) (unavez_held_keys{cause="steps-changed"}) > 0
        labels: { severity: page }
        annotations:
          summary: The code does not match the steps of a key, or breaks a rule of steps
      - alert: UnavezKeyOfAnotherService
        expr: sum by (job) (increase(unavez_faults_total{source="service"}[15m])) > 0
        labels: { severity: page }
        annotations:
          summary: Work was refused because another service has used its key
      - alert: UnavezValueNotStored
        expr: sum by (job) (increase(unavez_faults_total{source="value"}[15m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: Work had its effect, but its value could not be stored
      - alert: UnavezContradiction
        expr: increase(unavez_contradictions_total[15m]) > 0
        labels: { severity: page }
        annotations:
          summary: A late result contradicts a verdict, or a signal has reached no wait, so money may be unaccounted for
      - alert: UnavezContradictionUnhandled
        # The counter misses what a command finds, or a process that ends before its next scrape.
        expr: max by (job) (unavez_contradicted_keys >= 0) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: A key has a contradiction that nobody has marked as handled
      - alert: UnavezStoreStopped
        expr: max by (job) (unavez_store_stopped == 1)
        labels: { severity: page }
        annotations:
          summary: The store lost writes or its clock leapt, and payments are refused until a person accepts that
      - alert: UnavezStorePaused
        expr: max by (job) (unavez_store_paused == 1)
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: The store has been paused on purpose for 30 minutes, and payments are refused until it is resumed
      - alert: UnavezStoreFailing
        expr: increase(unavez_faults_total{source="store"}[2m]) > 0
        for: 3m
        labels: { severity: page }
        annotations:
          summary: The store is failing, and payments are refused with 503
      - alert: UnavezUpstreamDown
        expr: max by (job) (unavez_upstream_down) > 0
        for: 3m
        labels: { severity: page }
        annotations:
          summary: The gateway's upstream is down, and new payments are refused with 503
      - alert: UnavezRecordUnreadable
        expr: increase(unavez_faults_total{source="record"}[15m]) > 0
        labels: { severity: page }
        annotations:
          summary: A record is damaged, or its secret is missing
      - alert: UnavezStoreSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(unavez_store_call_seconds_bucket{call=~"insert|swap"}[5m]))) > 0.25
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: One store write in a hundred takes more than 250 ms
      - alert: UnavezRequestsWithoutKey
        expr: sum by (job, route) (rate(unavez_requests_without_key_total[15m])) > 0
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: A caller keeps sending requests with no key
