{{- if (.Values.enroll).enabled }}
{{- $name := include "kube-levee.name" . }}
{{- $part := list . "enroll" }}
{{- $wanted := include "kube-levee.wanted" . | fromYaml }}
{{- $nodeSelector := include "kube-levee.nodeLabels" .Values.enroll.nodeSelector | fromJson }}
{{- $port := .Values.enroll.webhookPort | default 7445 | int -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
data:
  settings.json: |
    {{- dict "accounts" $wanted.agents "presets" $wanted.presets "workloads" $wanted.workloads
      "withoutRelays" (not (include "kube-levee.hasRelays" .)) "nodeSelector" $nodeSelector "upstreams" .Values.upstreams
      "replicaSelector" (printf "app.kubernetes.io/name=kube-levee,app.kubernetes.io/instance=%s" .Release.Name)
      | toPrettyJson | nindent 4 }}
  workload-namespaces: {{ include "kube-levee.workloadNamespaces" . | fromJsonArray | join "," | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
spec:
  # While it is away, running agents are not affected, and new pods use the apiservers.
  replicas: 1
  # The old pod stays until the new one works.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # Longer than a new pod takes to exit if it does not work. On the same node, the old one answers its probes.
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "kube-levee.partLabels" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kube-levee.partLabels" $part | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}-enroll
      {{- include "kube-levee.enrollPod" . | nindent 6 }}
            # Not on loopback, where Talos has this port.
            - --listen={{ if eq (include "kube-levee.host" .) "[::]" }}[$(NODE_ADDRESS)]{{ else }}$(NODE_ADDRESS){{ end }}:{{ $port }}
            - --log-format=json
          # It declares no ports, or the scheduler would not put a new pod beside the old one.
          # It has no certificate until it has reached an apiserver. A restart would not help with that, so this
          # probe holds back the liveness probe for days. It asks for /readyz, because a predecessor of an earlier
          # version may be the one that answers, and has no /livez.
          startupProbe:
            httpGet: {scheme: HTTPS, path: /readyz, port: {{ $port }}}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 100000
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /livez, port: {{ $port }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /readyz, port: {{ $port }}}
            timeoutSeconds: 5
            periodSeconds: 3
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "kube-levee.partLabels" $part | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: {{ $port }}}
---
# `kube-levee enroll` fills in each caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "kube-levee.partClusterMetadata" $part | nindent 2 }}
  annotations:
    # Without this, AKS calls no webhook for kube-system.
    admissions.enforcer/disabled: "true"
webhooks:
  {{- $common := dict "admissionReviewVersions" (list "v1") "failurePolicy" "Ignore" "timeoutSeconds" 5
    "clientConfig" (dict "service" (dict "namespace" .Release.Namespace "name" (printf "%s-enroll" $name))) }}
  - name: pods.enroll.kube-levee.io
    {{- toYaml $common | nindent 4 }}
    # It may publish our CA in the pod's namespace.
    sideEffects: NoneOnDryRun
    # A later webhook may set half of the pod's address.
    reinvocationPolicy: IfNeeded
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    # The apiserver sends us no other pods, and so none of them ever waits for us.
    matchConditions:
      - name: of-a-workload
        expression: >-
          object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind in ["DaemonSet", "ReplicaSet", "StatefulSet"])
      - name: not-our-own
        expression: >-
          !object.metadata.?labels[?"app.kubernetes.io/name"].orValue("").startsWith("kube-levee")
      - name: chosen
        expression: >-
          [string(object.spec.?serviceAccountName.orValue("")), "*"].exists(name,
            request.namespace + ":" + name in {{ append $wanted.workloads "" | toJson }}
          ) || (
            request.namespace + ":" + object.spec.?serviceAccountName.orValue("") in {{ append $wanted.agents "" | toJson }} &&
            object.spec.?hostNetwork.orValue(false) &&
            object.metadata.ownerReferences.exists(owner, owner.kind == "DaemonSet")
          )
  # `kube-levee doctor` makes such a ConfigMap in a dry run.
  - name: check.enroll.kube-levee.io
    {{- toYaml $common | nindent 4 }}
    sideEffects: None
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    objectSelector:
      matchLabels: {kube-levee.io/webhook-check: {{ $name }}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
---
# Admission policies narrow each of these rights to write. A policy cannot narrow evictions, so there are none.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kube-levee.partClusterMetadata" $part | nindent 2 }}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [{{ $name }}-enroll], verbs: [get, update, patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-relay], verbs: [get, update]}
  # Where kube-proxy's usual manifests keep its config and its kubeconfig.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-proxy, kube-proxy-config], verbs: [get]}
  # Where Calico's operator and manifests keep the CNI config.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cni-config, calico-config, canal-config], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "kube-levee.partClusterMetadata" $part | nindent 2 }}
{{ include "kube-levee.partBinding" (append $part "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-ca, {{ $name }}-relay-tls, {{ $name }}-replica-tls], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-enroll, {{ $name }}-off, kube-root-ca.crt], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [create]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $name }}-api], verbs: [get, update]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [{{ $name }}-api-fallback], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
{{ include "kube-levee.partBinding" (append $part "Role") }}
{{- if get .Values.presets "kube-proxy" }}
---
# Some platforms put a hash into the names of kube-proxy's ConfigMaps, so no rule can name them.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  name: {{ $name }}-kube-proxy
  labels:
    {{- include "kube-levee.partLabels" $part | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  name: {{ $name }}-kube-proxy
  labels:
    {{- include "kube-levee.partLabels" $part | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-kube-proxy}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ $name }}-enroll}
{{- end }}
{{- end }}
