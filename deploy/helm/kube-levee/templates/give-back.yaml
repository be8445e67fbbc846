{{- /* Before enrolment goes, a hook gives every enrolled agent back. If it fails, Helm removes nothing. */}}
{{- $name := include "kube-levee.name" . }}
{{- $enroll := .Values.enroll | default dict }}
{{- $wasEnabled := or $enroll.giveBack (lookup "apps/v1" "DaemonSet" .Release.Namespace (printf "%s-relay" $name)) (lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-relay" $name)) }}
{{- /* `kubectl apply` knows nothing of hooks, and would run the Job as it installs. */}}
{{- $isHelm := lookup "v1" "Namespace" "" "kube-system" }}
{{- if $enroll.enabled | default false | ternary $isHelm $wasEnabled }}
{{- $part := list . "give-back" }}
{{- $hook := dict
  "helm.sh/hook" ($enroll.enabled | default false | ternary "pre-delete" "pre-delete,pre-install,pre-upgrade")
  "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded"
}}
{{- $seconds := $enroll.giveBackSeconds | default 270 | int }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook }}
{{- include "kube-levee.podPolicy" (dict "part" $part "annotations" $first) }}
{{- /* A Role in each namespace would fail this hook once one of them is deleted. */}}
{{- $evictIn := include "kube-levee.workloadNamespaces" . | fromJsonArray }}
{{- if $evictIn }}
{{- include "kube-levee.policy" (dict "part" $part "annotations" $first "subject" "evict"
  "rule" (dict "operations" (list "CREATE") "resources" (list "pods/eviction"))
  "expression" (printf "request.namespace in %s" (toJson $evictIn))
  "message" "this account may evict pods only in the namespaces of enroll.accounts"
) }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kube-levee.partClusterMetadata" $part | nindent 2 }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  {{- if $evictIn }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, statefulsets], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $name }}-api], verbs: [delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-enroll], verbs: [get, delete]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}-relay], verbs: [delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-relay], verbs: [get, list, update, delete]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-ca, {{ $name }}-relay-tls, {{ $name }}-replica-tls], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "kube-levee.partClusterMetadata" $part | nindent 2 }}
  annotations: {{ toJson $hook }}
{{ include "kube-levee.partBinding" (append $part "ClusterRole") }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
  # Helm ends by saying that it kept the relays, although this Job has deleted them. The log puts that right.
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed,hook-succeeded") $hook | toJson }}
spec:
  backoffLimit: 0
  # The program keeps its own time. These two clear away a Job that never started, or whose give-back was called off.
  activeDeadlineSeconds: {{ add $seconds 300 }}
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        {{- include "kube-levee.partLabels" $part | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}-give-back
      restartPolicy: Never
      {{- include "kube-levee.enrollPod" . | nindent 6 }}
            - --give-back
            - --timeout={{ $seconds }}s
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
