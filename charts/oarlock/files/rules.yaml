# Prometheus alert rules. `runbook` is a heading of docs/runbook.md.
groups:
  - name: oarlock
    rules:
      - alert: OarlockNoGroupReady
        # A first start may take long to download its weights, so only one that has served counts.
        expr: |
          max by (namespace, deployment) (oarlock_operator_desired_groups) > 0
          and on (namespace, deployment) max_over_time(oarlock_operator_groups{phase="Ready"}[7d]) > 0
          unless on (namespace, deployment) oarlock_operator_groups{phase="Ready"} > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No group of {{ $labels.namespace }}/{{ $labels.deployment }} is ready, so its requests fail."
          runbook: no-group-is-ready
      - alert: OarlockStalled
        expr: max by (namespace, deployment) (oarlock_operator_condition{type="Stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A person is needed: see kubectl describe idep -n {{ $labels.namespace }} {{ $labels.deployment }}."
          runbook: no-group-is-ready
      - alert: OarlockDegraded
        expr: max by (namespace, deployment) (oarlock_operator_condition{type="Degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has been degraded for 15 minutes."
          runbook: no-group-is-ready
      - alert: OarlockRestartsRepeat
        # Not increase(): a rare reason's series is born at 1, and increase() would miss that restart.
        expr: |
          sum by (namespace, deployment) (
            oarlock_operator_restarts_total - oarlock_operator_restarts_total offset 30m >= 0
            or oarlock_operator_restarts_total
          ) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} restarted {{ $value }} times in 30 minutes."
          runbook: restarts-repeat
      - alert: OarlockOperatorDown
        expr: absent(oarlock_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator holds the Lease. Groups serve on, but lost pods are not replaced.
          runbook: the-operator-is-down
      - alert: OarlockReconcileFailing
        expr: sum by (namespace, deployment) (rate(oarlock_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator keeps failing to act on {{ $labels.namespace }}/{{ $labels.deployment }}; read its log."
          runbook: the-operator-is-down
