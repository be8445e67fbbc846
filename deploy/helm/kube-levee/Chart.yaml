apiVersion: v2
name: kube-levee
description: A load-shedding proxy for the Kubernetes API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
