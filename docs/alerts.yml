# Example Prometheus rules. docs/runbook.md says what to do about each.
groups:
  - name: unavez
    rules:
      - alert: UnavezKeyUnknown
        # A reconciler needs the timeout and the grace period, 7 minutes by default, before it can free a key.
        expr: max by (job) (unavez_oldest_unknown_key_age_seconds >= 0) > 900
        labels: { severity: page }
        annotations:
          summary: A payment has been unknown for more than 15 minutes
      - alert: UnavezContradiction
        expr: increase(unavez_contradictions_total[15m]) > 0
        labels: { severity: page }
        annotations:
          summary: A late result contradicts a verdict, so money may have moved twice
      - alert: UnavezStoreStopped
        expr: max by (job) (unavez_store_stopped == 1)
        labels: { severity: page }
        annotations:
          summary: The store lost writes or its clock leapt, and payments are refused until a person accepts that
      - alert: UnavezStoreFailing
        expr: increase(unavez_faults_total{source="store"}[2m]) > 0
        for: 3m
        labels: { severity: page }
        annotations:
          summary: The store is failing, and payments are refused with 503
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
