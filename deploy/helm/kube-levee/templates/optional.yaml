{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "kube-levee.labels" . | nindent 6 }}
  endpoints:
    - port: admin
{{- if include "kube-levee.hasRelays" . }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kube-levee.partMetadata" (list . "relay") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kube-levee.partLabels" (list . "relay") | nindent 4 }}
  ports:
    - {name: admin, port: {{ include "kube-levee.relayAdminPort" . }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kube-levee.partMetadata" (list . "relay") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "kube-levee.partLabels" (list . "relay") | nindent 6 }}
  endpoints:
    - port: admin
{{- end }}
{{- if (.Values.enroll).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kube-levee.partMetadata" (list . "enroll") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "kube-levee.partLabels" (list . "enroll") | nindent 6 }}
  endpoints:
    - port: webhook
      scheme: https
      tlsConfig:
        serverName: {{ include "kube-levee.name" . }}-enroll.{{ .Release.Namespace }}.svc
        ca:
          configMap: {name: {{ include "kube-levee.name" . }}-relay, key: replica-ca.crt}
{{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
  {{- if (.Values.enroll).enabled }}
  {{- $groups = concat $groups (.Files.Get "files/enrolment-alerts.yaml" | fromYaml).groups }}
  {{- end }}
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- with .Values.tls.certManager }}
{{- if .enabled }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "kube-levee.metadata" $ | nindent 2 }}
spec:
  secretName: {{ $.Values.tls.secretName }}
  issuerRef: {{ required "tls.certManager.issuerRef is required" (.issuerRef | default nil) | toJson }}
  dnsNames: {{ toJson .dnsNames }}
  ipAddresses: {{ toJson .ipAddresses }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
{{- end }}
{{- end }}
