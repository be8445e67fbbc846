groups:
  - name: kube-levee-enrolment
    rules:
      - alert: KubeLeveeNodesWithoutRelay
        expr: max(levee_enroll_nodes_without_relay) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have enrolled agents but no running relay, and are not repaired yet. `kube-levee doctor` names them."
      - alert: KubeLeveeRelaysDown
        expr: max(levee_enroll_relays_unready) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} relays are not ready although their nodes are up. `kube-levee doctor` says why."
      - alert: KubeLeveeRelaysCannotFallBack
        expr: count(levee_relay_can_fall_back == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes reach no apiserver directly, so their agents depend on the replicas. `kube-levee doctor` names them."
      - alert: KubeLeveeEnrollDown
        expr: absent(levee_enroll_failing)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "`kube-levee enroll` is down, or Prometheus cannot reach it. While it is down, no node is repaired. Run `kube-levee doctor`."
      - alert: KubeLeveeEnrollFailing
        expr: max(levee_enroll_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "`kube-levee enroll` cannot keep its certificates and addresses up to date. Its log says why."
      - alert: KubeLeveeRepairedNodes
        # `increase` misses what a new pod counted before its first scrape, so a new series above 0 counts too.
        expr: >-
          count(
            increase(levee_enroll_repairs_total[30m]) > 0
            or (max_over_time(levee_enroll_repairs_total[30m]) > 0 unless last_over_time(levee_enroll_repairs_total[1d] offset 30m))
          )
        labels: {severity: warning}
        annotations:
          summary: "Agents were restarted because they could not use their relay. `kubectl get events -A --field-selector reason=Repaired` names them."
