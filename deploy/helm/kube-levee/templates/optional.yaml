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
{{- if (.Values.enroll).enabled }}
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
    - {name: admin, port: {{ .Values.enroll.relayAdminPort }}}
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
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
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
