# The built-in resources that the proxy caches unless it is told otherwise. With enroll.accounts, it may read them.
resources:
  - endpoints
  - namespaces
  - nodes
  - pods
  - serviceaccounts
  - services
  - customresourcedefinitions.apiextensions.k8s.io
  - daemonsets.apps
  - deployments.apps
  - replicasets.apps
  - statefulsets.apps
  - jobs.batch
  - endpointslices.discovery.k8s.io
  - ingresses.networking.k8s.io
  - networkpolicies.networking.k8s.io
  - servicecidrs.networking.k8s.io
