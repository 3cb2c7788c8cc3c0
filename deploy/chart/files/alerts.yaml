# The chart puts monitoring.runbookUrl in place of docs/runbook.md.
groups:
  - name: slipway-predictors
    rules:
      - alert: SlipwayRequestsFail
        expr: |
          sum by (submission) (rate(slipway_requests_total{status=~"5.."}[5m]))
            / sum by (submission) (rate(slipway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 5% of the requests to {{ $labels.submission }} fail."
          runbook_url: docs/runbook.md#slipwayrequestsfail
      - alert: SlipwayOverloaded
        expr: |
          sum by (submission) (rate(slipway_requests_total{status="429"}[5m]))
            / sum by (submission) (rate(slipway_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.submission }} turns requests away, since its queue is full."
          runbook_url: docs/runbook.md#slipwayoverloaded
      - alert: SlipwaySlow
        expr: histogram_quantile(0.7, sum by (submission, le) (rate(slipway_request_seconds_bucket[5m]))) > 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.submission }} is slower than the gate's default limit."
          runbook_url: docs/runbook.md#slipwayslow
  # Airflow sends these by StatsD. They are named as its Helm chart's exporter names them.
  - name: slipway-platform
    rules:
      - alert: SlipwayEndpointDown
        expr: max(airflow_slipway_endpoints_not_serving) > 0
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "An endpoint points to a submission that is not serving."
          runbook_url: docs/runbook.md#slipwayendpointdown
      - alert: SlipwayServiceNotReady
        expr: max(airflow_slipway_services_not_ready) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A deployed service has no ready replica."
          runbook_url: docs/runbook.md#slipwayservicenotready
      - alert: SlipwaySweeperStopped
        expr: time() - max(airflow_slipway_sweep_last_success) > 1800 or absent(airflow_slipway_sweep_last_success)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No sweep has succeeded for half an hour."
          runbook_url: docs/runbook.md#slipwaysweeperstopped
      - alert: SlipwayWebhooksWaiting
        expr: max(airflow_slipway_webhooks_waiting) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Webhooks have been waiting for half an hour."
          runbook_url: docs/runbook.md#slipwaywebhookswaiting
  - name: slipway-gateway
    rules:
      - alert: SlipwayGatewayDown
        expr: count(slipway_gateway_requests_open) < 2 or absent(slipway_gateway_requests_open)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway has fewer than two pods."
          runbook_url: docs/runbook.md#slipwaygatewaydown
      - alert: SlipwayGatewayFails
        expr: |
          sum(rate(slipway_gateway_requests_total{status=~"5.."}[5m]))
            / sum(rate(slipway_gateway_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 2% of the calls through the gateway fail."
          runbook_url: docs/runbook.md#slipwaygatewayfails
      - alert: SlipwayGatewayStale
        expr: time() - min(slipway_gateway_last_read_time) > 120 or time() - min(slipway_gateway_last_write_time) > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway cannot use the ledger, so revoked keys still work and counts are waiting."
          runbook_url: docs/runbook.md#slipwaygatewaystale
