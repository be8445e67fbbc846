{{- define "kube-levee.name" -}}
{{ .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-kube-levee" .Release.Name) (contains "kube-levee" .Release.Name)) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "kube-levee.labels" -}}
app.kubernetes.io/name: kube-levee
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* The metadata of a cluster-scoped object. */}}
{{- define "kube-levee.clusterMetadata" -}}
name: {{ include "kube-levee.name" . }}
labels:
  {{- include "kube-levee.labels" . | nindent 2 }}
{{- end }}

{{/* The metadata of a namespaced object. The labels come last, so that a template can append more. */}}
{{- define "kube-levee.metadata" -}}
namespace: {{ .Release.Namespace }}
{{ include "kube-levee.clusterMetadata" . }}
{{- end }}

{{- define "kube-levee.image" -}}
{{- with .Values.image -}}
image: {{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
imagePullPolicy: {{ .pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
{{- end }}

{{/* What every pod of ours has. Each must work before the pod network and the cluster's DNS do. */}}
{{- define "kube-levee.pod" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The `kubernetes` Service's EndpointSlice, as YAML. It is empty where Helm cannot see the cluster. */}}
{{- define "kube-levee.apiserverSlice" -}}
{{- if (.Values.enroll).enabled }}
{{- lookup "discovery.k8s.io/v1" "EndpointSlice" "default" "kubernetes" | toYaml }}
{{- end }}
{{- end }}

{{/* The address for a port on the host network. */}}
{{- define "kube-levee.host" -}}
{{- $slice := include "kube-levee.apiserverSlice" . | fromYaml }}
{{- if or .Values.ipv6 (eq ($slice.addressType | default "") "IPv6") }}[::]{{ else }}0.0.0.0{{ end }}
{{- end }}

{{/* Not empty if the replicas serve the certificate of tls.secretName. */}}
{{- define "kube-levee.hasOwnCertificate" -}}
{{- if or (not (.Values.enroll).enabled) .Values.enroll.keepCertificate .Values.tls.certManager.enabled (lookup "v1" "Secret" .Release.Namespace .Values.tls.secretName) }}yes{{ end }}
{{- end }}

{{/* Not empty if a relay runs on each node. `helm upgrade --reuse-values` may leave the value out. */}}
{{- define "kube-levee.hasRelays" -}}
{{- if and (.Values.enroll).enabled (ne (toString .Values.enroll.relays) "false") }}yes{{ end }}
{{- end }}

{{/*
What the presets, enroll.accounts, extraResources and extraSharedIdentities ask for, as YAML. `agents` are the
presets' accounts, and `workloads` those of enroll.accounts.
*/}}
{{- define "kube-levee.wanted" -}}
{{- $resources := .Values.extraResources }}
{{- $users := .Values.extraSharedIdentities }}
{{- $onDemand := list }}
{{- $agents := list }}
{{- $rules := .Values.rules | default list }}
{{- $presets := dict }}
{{- range $name, $preset := .Files.Get "files/presets.yaml" | fromYaml }}
{{- if get $.Values.presets $name }}
{{- $resources = concat $resources $preset.resources }}
{{- $onDemand = concat $onDemand ($preset.onDemand | default list) }}
{{- $added := get ($.Values.presetAccounts | default dict) $name | default list }}
{{- $_ := set $presets $name (concat $preset.accounts $added) }}
{{- $agents = concat $agents $preset.accounts $added }}
{{- $usualUsers := include "kube-levee.users" $preset.accounts | fromJsonArray }}
{{- $addedUsers := include "kube-levee.users" $added | fromJsonArray }}
{{- $users = concat $users $usualUsers $addedUsers }}
{{- if $.Values.presetRules }}
{{- range $preset.rules }}
{{- $_ := set .match "users" (concat (.match.users | default $usualUsers) $addedUsers) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- $workloads := (.Values.enroll).accounts | default list }}
{{- if $workloads }}
{{- $onDemand = concat $onDemand (.Files.Get "files/cached-by-default.yaml" | fromYaml).resources }}
{{- $users = concat $users (include "kube-levee.users" $workloads | fromJsonArray) }}
{{- end }}
{{- range list .Values.config.cache .Values.config.warm | compact }}
{{- $onDemand = concat $onDemand (kindIs "slice" . | ternary . (list .) | join "," | nospace | splitList ",") }}
{{- end }}
{{- dict "resources" (uniq $resources | sortAlpha) "onDemand" (without $onDemand "*") "agents" (uniq $agents) "presets" $presets "workloads" $workloads "users" (uniq $users | sortAlpha) "rules" $rules | toYaml }}
{{- end }}

{{/* The user names of those accounts in a list that are named in full, as JSON. */}}
{{- define "kube-levee.users" -}}
{{- $users := list }}
{{- range . }}
{{- if not (hasSuffix ":*" .) }}
{{- $users = append $users (printf "system:serviceaccount:%s" .) }}
{{- end }}
{{- end }}
{{- toJson $users }}
{{- end }}

{{/* The namespaces of the chosen accounts, as JSON. */}}
{{- define "kube-levee.chosenNamespaces" -}}
{{- $wanted := include "kube-levee.wanted" . | fromYaml }}
{{- $namespaces := list }}
{{- range concat $wanted.agents $wanted.workloads }}
{{- $namespaces = append $namespaces (splitList ":" . | first) }}
{{- end }}
{{- uniq $namespaces | toJson }}
{{- end }}

{{/*
The namespaces that enroll.accounts names or has named, as JSON. Pods there stay enrolled after their account
is dropped, and the give-back may have to evict them.
*/}}
{{- define "kube-levee.workloadNamespaces" -}}
{{- $earlier := lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-enroll" (include "kube-levee.name" .)) }}
{{- $namespaces := get ($earlier.data | default dict) "workload-namespaces" | splitList "," | compact }}
{{- range (.Values.enroll).accounts }}
{{- $namespaces = append $namespaces (splitList ":" . | first) }}
{{- end }}
{{- uniq $namespaces | toJson }}
{{- end }}

{{- define "kube-levee.config" -}}
{{- $wanted := include "kube-levee.wanted" . | fromYaml }}
{{- $host := include "kube-levee.host" . }}
{{- $config := dict
  "upstream" .Values.upstreams
  "listen" (printf "%s:%d" $host (int .Values.port))
  "admin-listen" (printf "%s:%d" $host (int .Values.adminPort))
  "tls-cert-file" "/var/run/kube-levee/tls/tls.crt"
  "tls-private-key-file" "/var/run/kube-levee/tls/tls.key"
  "warm" $wanted.resources
  "shared-identity" $wanted.users
  "observe" .Values.observe
  "drain-timeout" (printf "%ds" (int .Values.drainSeconds))
  "log-format" "json"
}}
{{- if (.Values.enroll).enabled }}
{{- $_ := set $config "upstream-file" "/var/run/kube-levee/directory/endpoints.json" }}
{{- $_ := set $config "relay-tls-dir" "/var/run/kube-levee/replica-tls" }}
{{- else if and (not .Values.upstreams) (int .Values.replicas) }}
{{- fail "set upstreams to the apiservers' addresses, or set enroll.enabled=true" }}
{{- end }}
{{- if .Values.localTokenChecks }}
{{- $_ := set $config "local-token-checks" true }}
{{- end }}
{{- if .Values.observe }}
{{- $_ := set $config "observe-replicas" (max 1 (int .Values.replicas)) }}
{{- end }}
{{- if $wanted.rules }}
{{- $_ := set $config "rules" $wanted.rules }}
{{- end }}
{{- if .Values.frontProxySecretName }}
{{- $_ := set $config "proxy-client-cert-file" "/var/run/kube-levee/front-proxy/tls.crt" }}
{{- $_ := set $config "proxy-client-key-file" "/var/run/kube-levee/front-proxy/tls.key" }}
{{- end }}
{{- mergeOverwrite $config .Values.config | toYaml }}
{{- end }}
