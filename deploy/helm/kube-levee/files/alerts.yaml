groups:
  - name: kube-levee
    rules:
      - alert: KubeLeveeCutOff
        expr: sum without (state) (levee_upstream_endpoints{state=~"up|unready"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can reach no apiserver. Run `kube-levee doctor` in its pod."
      - alert: KubeLeveeNodesFellBack
        expr: sum(levee_relay_fallback) > 0 unless max(levee_switched_off) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes reach no ready replica, so their agents use the apiservers. Check the replicas, and any firewall before their port."
      - alert: KubeLeveeSwitchedOff
        expr: max(levee_switched_off) == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "kube-levee has been switched off for a day, and shields no apiserver. `kube-levee on` switches it on."
      - alert: KubeLeveeMirrorStale
        expr: levee_mirror_staleness_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The mirror of {{ $labels.resource }} on {{ $labels.instance }} has lost its watch."
      - alert: KubeLeveeFoundDifference
        expr: increase(levee_mirror_verifications_total{result=~"mirror-wrong|apiserver-wrong"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found a cache that differs from etcd. Its log names the object."
      - alert: KubeLeveeUnsettledDifference
        expr: increase(levee_mirror_verifications_total{result="unsettled"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "A mirror on {{ $labels.instance }} keeps differing from an apiserver. Its log names the object."
      - alert: KubeLeveeShedding
        expr: sum by (instance) (rate(levee_requests_total{outcome="shed"}[5m])) > 0.05 * sum by (instance) (rate(levee_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers 429 to over 5% of requests. `kube-levee top` names the clients."
      - alert: KubeLeveeOverload
        expr: max(levee_auto_shed_accounts) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "One account's lists overload the apiserver, and are being cut. `kube-levee top` names it, and what would absorb them."
      - alert: KubeLeveeNotMirroring
        expr: sum by (instance) (rate(levee_requests_total{reason="no-mirror", code="200"}[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} forwards reads that it should cache. `kube-levee status` says why."
      - alert: KubeLeveeCacheNearlyFull
        expr: sum by (instance) (levee_mirror_bytes) > 0.55 * sum by (instance) (levee_cache_limit_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} may soon drop a mirror. Raise its memory limit."
      - alert: KubeLeveeConfigBroken
        expr: levee_config_broken == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot apply its config file, and would not start with it. Its log says why."
      - alert: KubeLeveeCertificateExpiring
        expr: levee_serving_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} ends within 14 days. Renew it with `kube-levee certs`."
