{{- define "kube-levee.name" -}}
{{ ternary .Release.Name (printf "%s-kube-levee" .Release.Name) (contains "kube-levee" .Release.Name) | trunc 63 | trimSuffix "-" }}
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

{{/* The resources and users of the enabled presets, plus extraResources and extraSharedIdentities, as YAML. */}}
{{- define "kube-levee.wanted" -}}
{{- $resources := .Values.extraResources }}
{{- $users := .Values.extraSharedIdentities }}
{{- $rules := .Values.rules | default list }}
{{- range $name, $preset := .Files.Get "files/presets.yaml" | fromYaml }}
{{- if get $.Values.presets $name }}
{{- $resources = concat $resources $preset.resources }}
{{- $accounts := list }}
{{- range $preset.accounts }}
{{- $accounts = append $accounts (printf "system:serviceaccount:%s" .) }}
{{- end }}
{{- $users = concat $users $accounts }}
{{- if $.Values.presetRules }}
{{- range $preset.rules }}
{{- $_ := set .match "users" $accounts }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- dict "resources" (uniq $resources | sortAlpha) "users" (uniq $users | sortAlpha) "rules" $rules | toYaml }}
{{- end }}

{{- define "kube-levee.config" -}}
{{- $wanted := include "kube-levee.wanted" . | fromYaml }}
{{- $config := dict
  "upstream" .Values.upstreams
  "listen" (printf "0.0.0.0:%d" (int .Values.port))
  "admin-listen" (printf "0.0.0.0:%d" (int .Values.adminPort))
  "tls-cert-file" "/var/run/kube-levee/tls/tls.crt"
  "tls-private-key-file" "/var/run/kube-levee/tls/tls.key"
  "warm" $wanted.resources
  "shared-identity" $wanted.users
  "observe" .Values.observe
  "drain-timeout" (printf "%ds" (int .Values.drainSeconds))
  "log-format" "json"
}}
{{- if $wanted.rules }}
{{- $_ := set $config "rules" $wanted.rules }}
{{- end }}
{{- if .Values.frontProxySecretName }}
{{- $_ := set $config "proxy-client-cert-file" "/var/run/kube-levee/front-proxy/tls.crt" }}
{{- $_ := set $config "proxy-client-key-file" "/var/run/kube-levee/front-proxy/tls.key" }}
{{- end }}
{{- mergeOverwrite $config .Values.config | toYaml }}
{{- end }}
