{{- $name := include "kube-levee.name" . }}
{{- $enrolling := (.Values.enroll).enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "kube-levee.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # Stop a replica before starting its replacement: an extra pod would need a spare node for its host ports.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # A kubelet takes about a minute to show its relay a new replica, so the old ones must not all go sooner.
  # Three drains and three of these pauses fit into Helm's five minutes.
  minReadySeconds: {{ min 30 .Values.drainSeconds }}
  progressDeadlineSeconds: {{ add 600 (mul 2 .Values.drainSeconds) }}
  selector:
    matchLabels:
      {{- include "kube-levee.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kube-levee.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
        {{- if $enrolling }}
        # The Service of enrolled pods on the pod network selects this.
        kube-levee.io/serves-pods: {{ $name }}
        {{- end }}
      annotations:
        {{- /* The replicas reload these keys, so a change to them restarts nothing. */}}
        checksum/config: {{ omit (include "kube-levee.config" . | fromYaml) "rules" "user-limits" "log-level" "client-qps" "client-burst" "max-client-watches" "max-client-connections" | toYaml | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "kube-levee.pod" . | nindent 6 }}
      {{- include "kube-levee.replicaPlacement" . | nindent 6 }}
      affinity: {{ include "kube-levee.affinity" .Values.affinity }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kube-levee.labels" . | nindent 14 }}
        {{- end }}
      serviceAccountName: {{ include "kube-levee.name" . }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      containers:
        - name: kube-levee
          {{- include "kube-levee.image" . | nindent 10 }}
          args: [serve]
          env:
            # Not a flag, so that `kube-levee doctor` reads the same config when you run it in this pod.
            - {name: KUBE_LEVEE_CONFIG, value: /var/run/kube-levee/config/config.yaml}
            # Not in the config file, which replicas of an earlier version reload during an upgrade.
            - {name: KUBE_LEVEE_OFF_SWITCH, value: {{ .Release.Namespace }}/{{ $name }}-off}
            {{- if include "kube-levee.hasRelays" . }}
            # `doctor` then goes through this node's relay, as an agent does.
            - {name: KUBE_LEVEE_SERVER, value: "https://127.0.0.1:7442"}
            - {name: KUBE_LEVEE_CERTIFICATE_AUTHORITY, value: /var/run/kube-levee/directory/ca.crt}
            {{- end }}
            {{- if $enrolling }}
            # As in the config file. With these, `doctor` can ask `enroll` even while that file is broken.
            {{- $config := include "kube-levee.config" . | fromYaml }}
            - {name: KUBE_LEVEE_UPSTREAM_FILE, value: {{ get $config "upstream-file" | quote }}}
            - {name: KUBE_LEVEE_RELAY_TLS_DIR, value: {{ get $config "relay-tls-dir" | quote }}}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: https, containerPort: {{ .Values.port }}, hostPort: {{ .Values.port }}}
            - {name: admin, containerPort: {{ .Values.adminPort }}, hostPort: {{ .Values.adminPort }}}
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: admin}
            timeoutSeconds: 5
            periodSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /var/run/kube-levee/config, readOnly: true}
            - {name: tls, mountPath: /var/run/kube-levee/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.frontProxySecretName }}
            - {name: front-proxy, mountPath: /var/run/kube-levee/front-proxy, readOnly: true}
            {{- end }}
            {{- if $enrolling }}
            - {name: directory, mountPath: /var/run/kube-levee/directory, readOnly: true}
            - {name: replica-tls, mountPath: /var/run/kube-levee/replica-tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kube-levee.name" . }}}
        - name: tls
          secret: {secretName: {{ if include "kube-levee.hasOwnCertificate" . }}{{ .Values.tls.secretName }}{{ else }}{{ $name }}-replica-tls{{ end }}, defaultMode: 288}
        # The CPU profiler writes one temporary file.
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        {{- with .Values.frontProxySecretName }}
        - name: front-proxy
          secret: {secretName: {{ . }}, defaultMode: 288}
        {{- end }}
        {{- if $enrolling }}
        - name: directory
          configMap: {name: {{ $name }}-relay}
        - name: replica-tls
          secret: {secretName: {{ $name }}-replica-tls, defaultMode: 288}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kube-levee.labels" . | nindent 6 }}
---
# Prometheus uses this Service, as can agents that may depend on kube-proxy. Others need a load balancer.
apiVersion: v1
kind: Service
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "kube-levee.labels" . | nindent 4 }}
  ports:
    - {name: https, port: {{ .Values.port }}, targetPort: https}
    - {name: admin, port: {{ .Values.adminPort }}, targetPort: admin}
