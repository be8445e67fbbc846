{{- /* Before an upgrade changes anything, the new image checks the new config. Scaling to 0 never waits for that. */}}
{{- if and .Release.IsUpgrade (int .Values.replicas) }}
{{- $name := include "kube-levee.name" . }}
{{- $part := list . "preflight" -}}
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  name: {{ trunc 53 $name | trimSuffix "-" }}-preflight
  labels:
    {{- include "kube-levee.partLabels" $part | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    # It runs before a give-back, which restarts agents.
    helm.sh/hook-weight: "-2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # A pod that cannot be placed, or whose image cannot be pulled, fails the Job well before Helm's timeout.
  activeDeadlineSeconds: 120
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        {{- include "kube-levee.partLabels" $part | nindent 8 }}
      annotations:
        # The replicas' ConfigMap still holds the old config.
        kube-levee.io/config: |
          {{- include "kube-levee.config" . | nindent 10 }}
    spec:
      {{- include "kube-levee.pod" . | nindent 6 }}
      {{- include "kube-levee.replicaPlacement" . | nindent 6 }}
      {{- /* A rule that keeps replicas apart would leave this pod no node. */}}
      affinity: {{ pick (include "kube-levee.affinity" .Values.affinity | fromJson) "nodeAffinity" | toJson }}
      {{- /* It needs only the cluster's CA. The replicas' account may have pull secrets, but this upgrade may be the one that creates it. */}}
      serviceAccountName: {{ if lookup "v1" "ServiceAccount" .Release.Namespace $name }}{{ $name }}{{ else }}default{{ end }}
      automountServiceAccountToken: true
      restartPolicy: Never
      containers:
        - name: preflight
          {{- include "kube-levee.image" . | nindent 10 }}
          args: [preflight]
          env:
            - {name: KUBE_LEVEE_CONFIG, value: /var/run/kube-levee/config/config.yaml}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {{ pick ((.Values.resources).limits | default dict) "cpu" "memory" | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /var/run/kube-levee/config, readOnly: true}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef: {fieldPath: "metadata.annotations['kube-levee.io/config']"}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
