{{/* Each takes the context and a part: `relay`, `enroll`, `give-back` or `preflight`. No part has the replicas' labels. */}}
{{- define "kube-levee.partLabels" -}}
app.kubernetes.io/name: kube-levee-{{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name }}
{{- end }}

{{- define "kube-levee.partClusterMetadata" -}}
{{- $name := include "kube-levee.name" (first .) }}
{{- if gt (len $name) 50 }}
{{- fail "with enrolment, the release's name may have at most 50 characters; set fullnameOverride" }}
{{- end -}}
name: {{ $name }}-{{ last . }}
labels:
  {{- include "kube-levee.partLabels" . | nindent 2 }}
{{- end }}

{{- define "kube-levee.partMetadata" -}}
namespace: {{ (first .).Release.Namespace }}
{{ include "kube-levee.partClusterMetadata" . }}
{{- end }}

{{/* A binding of a part's account to its role. The third element is `Role` or `ClusterRole`. */}}
{{- define "kube-levee.partBinding" -}}
{{- $name := printf "%s-%s" (include "kube-levee.name" (first .)) (index . 1) -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ last . }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ (first .).Release.Namespace }}, name: {{ $name }}}
{{- end }}

{{/* These two have defaults of their own, because `helm upgrade --reuse-values` leaves out what an earlier chart lacked. */}}
{{- define "kube-levee.relayAdminPort" -}}
{{ .Values.enroll.relayAdminPort | default 7441 }}
{{- end }}

{{- define "kube-levee.partResources" -}}
{{ . | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toJson }}
{{- end }}

{{/*
The pod of `kube-levee enroll`, less its own arguments. It finds an apiserver at the addresses that it
last published, at those that Helm saw, or through the `kubernetes` Service, whichever answers.
*/}}
{{- define "kube-levee.enrollPod" -}}
{{- $name := include "kube-levee.name" . }}
{{- $upstreams := .Values.upstreams }}
{{- $slice := include "kube-levee.apiserverSlice" . | fromYaml }}
{{- range not $upstreams | ternary $slice.endpoints list }}
{{- $host := eq $slice.addressType "IPv6" | ternary (printf "[%s]" (first .addresses)) (first .addresses) }}
{{- $upstreams = append $upstreams (printf "https://%s:%d" $host (int (first $slice.ports).port)) }}
{{- end }}
{{- include "kube-levee.pod" . }}
priorityClassName: system-cluster-critical
{{- $enroll := .Values.enroll | default dict }}
nodeSelector: {{ include "kube-levee.linuxNodeSelector" $enroll.webhookNodeSelector }}
affinity: {{ include "kube-levee.affinity" $enroll.webhookAffinity }}
tolerations:
  # No node is repaired while `enroll` is away, so it does not wait the usual five minutes for its own node.
  # On one that is not ready, it stays long enough to repair a CNI agent that the node is waiting for.
  {{- include "kube-levee.systemTolerations" 120 | nindent 2 }}
  - {operator: Exists, key: node.kubernetes.io/unreachable, effect: NoExecute, tolerationSeconds: 30}
  {{- with $enroll.webhookTolerations }}{{ toYaml . | nindent 2 }}{{ end }}
volumes:
  - name: directory
    configMap: {name: {{ $name }}-relay, optional: true}
containers:
  - name: enroll
    {{- include "kube-levee.image" . | nindent 4 }}
    resources: {{ include "kube-levee.partResources" $enroll.webhookResources }}
    env:
      - name: NODE_ADDRESS
        valueFrom: {fieldRef: {fieldPath: status.podIP}}
      # For `kube-levee doctor`, when you run it in this pod.
      - {name: KUBE_LEVEE_UPSTREAM_FILE, value: /var/run/kube-levee/directory/endpoints.json}
      - {name: KUBE_LEVEE_INSTALLATION, value: {{ .Release.Namespace }}/{{ $name }}}
    volumeMounts:
      - {name: directory, mountPath: /var/run/kube-levee/directory, readOnly: true}
    args:
      - enroll
      - --installation={{ .Release.Namespace }}/{{ $name }}
      - --upstream-file=/var/run/kube-levee/directory/endpoints.json
      {{- range $upstreams }}
      - --upstream={{ . }}
      {{- end }}
{{- end }}
