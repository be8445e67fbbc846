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
  # Wait out one drain between replacements, so that only one replica drains at a time.
  minReadySeconds: {{ .Values.drainSeconds }}
  progressDeadlineSeconds: {{ add 600 (mul 2 .Values.drainSeconds) }}
  selector:
    matchLabels:
      {{- include "kube-levee.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kube-levee.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "kube-levee.config" . | sha256sum }}
    spec:
      # The proxy must work before the pod network and the cluster's DNS do.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      tolerations:
        - {operator: Exists, effect: NoSchedule}
        - {operator: Exists, effect: NoExecute}
        - {operator: Exists, key: CriticalAddonsOnly}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kube-levee.labels" . | nindent 14 }}
      serviceAccountName: {{ include "kube-levee.name" . }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kube-levee
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            # Not a flag, so that `kube-levee doctor` reads the same config when you run it in this pod.
            - {name: KUBE_LEVEE_CONFIG, value: /var/run/kube-levee/config/config.yaml}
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /var/run/kube-levee/config, readOnly: true}
            - {name: tls, mountPath: /var/run/kube-levee/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.frontProxySecretName }}
            - {name: front-proxy, mountPath: /var/run/kube-levee/front-proxy, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kube-levee.name" . }}}
        - name: tls
          secret: {secretName: {{ .Values.tls.secretName }}, defaultMode: 288}
        # The CPU profiler writes one temporary file.
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        {{- with .Values.frontProxySecretName }}
        - name: front-proxy
          secret: {secretName: {{ . }}, defaultMode: 288}
        {{- end }}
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
