# Written by scripts/render-manifest. Set `upstream` and the image, and drop what your agents do not read.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  namespace: kube-system
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-levee
      app.kubernetes.io/instance: kube-levee
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: kube-system
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: kube-system
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
data:
  config.yaml: |
    admin-listen: 0.0.0.0:7444
    drain-timeout: 45s
    listen: 0.0.0.0:7443
    log-format: json
    observe: false
    shared-identity:
    - system:serviceaccount:calico-system:calico-cni-plugin
    - system:serviceaccount:calico-system:calico-node
    - system:serviceaccount:kube-flannel:flannel
    - system:serviceaccount:kube-system:calico-cni-plugin
    - system:serviceaccount:kube-system:calico-node
    - system:serviceaccount:kube-system:canal
    - system:serviceaccount:kube-system:cilium
    - system:serviceaccount:kube-system:kube-proxy
    tls-cert-file: /var/run/kube-levee/tls/tls.crt
    tls-private-key-file: /var/run/kube-levee/tls/tls.key
    upstream:
    - https://apiserver.example:6443
    warm:
    - '*.cilium.io'
    - '*.crd.projectcalico.org'
    - '*.policy.networking.k8s.io'
    - customresourcedefinitions.apiextensions.k8s.io:json
    - endpointslices.discovery.k8s.io
    - namespaces
    - networkpolicies.networking.k8s.io
    - nodes
    - nodes:json
    - pods
    - serviceaccounts
    - servicecidrs.networking.k8s.io
    - services
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: ["cilium.io"], resources: ["*"], verbs: [get, list, watch]}
  - {apiGroups: ["crd.projectcalico.org"], resources: ["*"], verbs: [get, list, watch]}
  - {apiGroups: ["policy.networking.k8s.io"], resources: ["*"], verbs: [get, list, watch]}
  - {apiGroups: ["apiextensions.k8s.io"], resources: ["customresourcedefinitions"], verbs: [get, list, watch]}
  - {apiGroups: ["discovery.k8s.io"], resources: ["endpointslices"], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: ["namespaces"], verbs: [get, list, watch]}
  - {apiGroups: ["networking.k8s.io"], resources: ["networkpolicies"], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: ["nodes"], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: ["pods"], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: ["serviceaccounts"], verbs: [get, list, watch]}
  - {apiGroups: ["networking.k8s.io"], resources: ["servicecidrs"], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: ["services"], verbs: [get, list, watch]}
  - {apiGroups: ["projectcalico.org"], resources: ["*"], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: ["endpoints"], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kube-levee}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: kube-levee}
---
# Lets the replicas see whether `kube-levee off` has been run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  name: kube-levee-off-switch
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-levee-off], verbs: [get]}
---
# Lets the proxy read the ConfigMap extension-apiserver-authentication, for the client CA's certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: kube-levee}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  name: kube-levee-off-switch
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kube-levee-off-switch}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: kube-levee}
---
# Prometheus uses this Service, as can agents that may depend on kube-proxy. Others need a load balancer.
apiVersion: v1
kind: Service
metadata:
  namespace: kube-system
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
spec:
  selector:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
  ports:
    - {name: https, port: 7443, targetPort: https}
    - {name: admin, port: 7444, targetPort: admin}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  namespace: kube-system
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
spec:
  replicas: 3
  # Stop a replica before starting its replacement: an extra pod would need a spare node for its host ports.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # A kubelet takes about a minute to show its relay a new replica, so the old ones must not all go sooner.
  # Three drains and three of these pauses fit into Helm's five minutes.
  minReadySeconds: 30
  progressDeadlineSeconds: 690
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-levee
      app.kubernetes.io/instance: kube-levee
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: kube-levee
        app.kubernetes.io/name: kube-levee
      annotations:
        checksum/config: bb6a5660f097271094583b0c207e88da2f2757ed38eadc41026de6420a06f42b
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      imagePullSecrets: []
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      priorityClassName: "system-cluster-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"effect":"NoSchedule","key":"node.kubernetes.io/not-ready","operator":"Exists"},{"effect":"NoExecute","key":"node.kubernetes.io/not-ready","operator":"Exists"},{"key":"node.kubernetes.io/network-unavailable","operator":"Exists"},{"key":"node.cloudprovider.kubernetes.io/uninitialized","operator":"Exists"},{"key":"node.cilium.io/agent-not-ready","operator":"Exists"},{"key":"node-role.kubernetes.io/control-plane","operator":"Exists"},{"key":"CriticalAddonsOnly","operator":"Exists"}]
      affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"eks.amazonaws.com/compute-type","operator":"NotIn","values":["fargate"]},{"key":"type","operator":"NotIn","values":["virtual-kubelet"]}]}]}}}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kube-levee
              app.kubernetes.io/instance: kube-levee
      serviceAccountName: kube-levee
      terminationGracePeriodSeconds: 60
      containers:
        - name: kube-levee
          image: kube-levee:0.1.0
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args: [serve]
          env:
            # Not a flag, so that `kube-levee doctor` reads the same config when you run it in this pod.
            - {name: KUBE_LEVEE_CONFIG, value: /var/run/kube-levee/config/config.yaml}
            # Not in the config file, which replicas of an earlier version reload during an upgrade.
            - {name: KUBE_LEVEE_OFF_SWITCH, value: kube-system/kube-levee-off}
          ports:
            - {name: https, containerPort: 7443, hostPort: 7443}
            - {name: admin, containerPort: 7444, hostPort: 7444}
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: admin}
            timeoutSeconds: 5
            periodSeconds: 5
          resources: {"limits":{"memory":"4Gi"},"requests":{"cpu":"500m","memory":"512Mi"}}
          volumeMounts:
            - {name: config, mountPath: /var/run/kube-levee/config, readOnly: true}
            - {name: tls, mountPath: /var/run/kube-levee/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: kube-levee}
        - name: tls
          secret: {secretName: kube-levee-tls, defaultMode: 288}
        # The CPU profiler writes one temporary file.
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: kube-levee
  labels:
    app.kubernetes.io/name: kube-levee
    app.kubernetes.io/instance: kube-levee
spec:
  priorityLevelConfiguration: {name: system}
  matchingPrecedence: 500
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: kube-system, name: kube-levee}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
