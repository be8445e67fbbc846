//! A pod, as the apiserver last showed it.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Pod(pub Value);

impl Pod {
    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap()
    }

    pub fn namespace(&self) -> &str {
        self.0["metadata"]["namespace"].as_str().unwrap()
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace(), self.name())
    }

    /// It is empty until the pod is scheduled.
    pub fn node(&self) -> &str {
        self.0["spec"]["nodeName"].as_str().unwrap_or_default()
    }

    /// Since the Unix epoch, in whole seconds.
    pub fn created(&self) -> Duration {
        let Time(time) = Time::deserialize(&self.0["metadata"]["creationTimestamp"]).unwrap();
        Duration::from_secs(time.as_second().unsigned_abs())
    }

    pub fn image(&self) -> &str {
        self.0["spec"]["containers"][0]["image"].as_str().unwrap()
    }

    /// The status of its first container.
    pub fn container(&self) -> &Value {
        &self.0["status"]["containerStatuses"][0]
    }

    pub fn is_running(&self) -> bool {
        self.container()["state"]["running"].is_object()
    }

    pub fn has_restarted(&self) -> bool {
        self.container()["restartCount"].as_u64().is_some_and(|count| count > 0)
    }

    pub fn is_ready(&self) -> bool {
        let mut conditions = self.0["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|one| one["type"] == "Ready" && one["status"] == "True")
    }

    pub fn is_terminating(&self) -> bool {
        !self.0["metadata"]["deletionTimestamp"].is_null()
    }

    pub fn is_enrolled(&self) -> bool {
        !self.0["metadata"]["labels"]["kube-levee.io/enrolled"].is_null()
    }

    pub fn is_on_our_service(&self) -> bool {
        !self.0["metadata"]["labels"]["kube-levee.io/enrolled-on-service"].is_null()
    }

    pub fn address(&self) -> &str {
        self.0["status"]["podIP"].as_str().unwrap()
    }
}
