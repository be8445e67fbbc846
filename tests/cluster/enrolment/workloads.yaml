# Three workloads on the pod network: CoreDNS, Prometheus, and a StatefulSet in which the test runs kubectl.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: dns}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: monitoring}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: coredns, namespace: dns}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: prometheus, namespace: monitoring}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: shell, namespace: monitoring}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: workloads}
    rules:
      - {apiGroups: ["", discovery.k8s.io], resources: [endpoints, endpointslices, namespaces, pods, services], verbs: [list, watch]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: workloads}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: workloads}
    subjects:
      - {kind: ServiceAccount, namespace: dns, name: coredns}
      - {kind: ServiceAccount, namespace: monitoring, name: prometheus}
      - {kind: ServiceAccount, namespace: monitoring, name: shell}

  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: coredns, namespace: dns}
    data:
      Corefile: |
        .:53 {
            ready
            kubernetes cluster.local
        }
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: coredns, namespace: dns}
    spec:
      replicas: 2
      # On its own, this would let both pods go at once.
      strategy: {rollingUpdate: {maxUnavailable: 2}}
      selector: {matchLabels: {workload: coredns}}
      template:
        metadata: {labels: {workload: coredns}}
        spec:
          serviceAccountName: coredns
          dnsPolicy: Default
          terminationGracePeriodSeconds: 1
          containers:
            - name: coredns
              image: images.test/coredns:1
              command: [coredns, -conf, /config/Corefile]
              readinessProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 1}
              volumeMounts: [{name: config, mountPath: /config}]
          volumes: [{name: config, configMap: {name: coredns}}]
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: coredns, namespace: dns}
    spec: {minAvailable: 1, selector: {matchLabels: {workload: coredns}}}

  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: prometheus, namespace: monitoring}
    data:
      prometheus.yaml: |
        global: {scrape_interval: 1h}
        scrape_configs:
          - job_name: pods
            kubernetes_sd_configs: [{role: pod}]
            relabel_configs: [{source_labels: [__meta_kubernetes_namespace], regex: default, action: keep}]
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: prometheus, namespace: monitoring}
    spec:
      selector: {matchLabels: {workload: prometheus}}
      template:
        metadata: {labels: {workload: prometheus}}
        spec:
          serviceAccountName: prometheus
          dnsPolicy: Default
          terminationGracePeriodSeconds: 1
          containers:
            - name: prometheus
              image: images.test/prometheus:1
              command: [prometheus, --config.file=/config/prometheus.yaml, --storage.tsdb.path=/data]
              readinessProbe: {httpGet: {path: /-/ready, port: 9090}, periodSeconds: 1}
              volumeMounts: [{name: config, mountPath: /config}]
          volumes: [{name: config, configMap: {name: prometheus}}]

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: shell, namespace: monitoring}
    spec:
      serviceName: shell
      selector: {matchLabels: {workload: shell}}
      template:
        metadata: {labels: {workload: shell}}
        spec:
          serviceAccountName: shell
          dnsPolicy: Default
          terminationGracePeriodSeconds: 1
          containers: [{name: shell, image: "images.test/tools:1"}]
