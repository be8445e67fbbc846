//! The off switch: a ConfigMap whose existence the replicas follow by themselves.
//!
//! It is in no chart, so an upgrade or a GitOps tool leaves it alone. The replicas' Deployment owns
//! it, so it goes when they are uninstalled.

use anyhow::{Context, Result, ensure};
use http::StatusCode;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use kube::{
    Resource,
    api::{DeleteParams, ObjectMeta, PostParams},
};

use super::Installation;
use crate::upstream::client::{OrCannot, has_status};

/// How the chart tells a replica which ConfigMap to follow.
const VARIABLE: &str = "KUBE_LEVEE_OFF_SWITCH";

pub async fn is_off(installation: &Installation) -> Result<bool> {
    let name = installation.named("off");
    let switch = installation.get::<ConfigMap>(&installation.namespace, &name).await?;
    Ok(switch.is_some())
}

pub async fn turn_off(installation: &Installation) -> Result<()> {
    let Installation { namespace, name, .. } = installation;
    let replicas = installation.get::<Deployment>(namespace, name).await?;
    let replicas = replicas.with_context(|| format!("{namespace}/{name} has no replicas"))?;
    ensure!(
        follows_the_switch(&replicas),
        "the replicas of {namespace}/{name} are of a release that has no off switch; \
         run `kubectl -n {namespace} scale deploy/{name} --replicas=0`"
    );
    let metadata = ObjectMeta {
        name: Some(installation.named("off")),
        owner_references: Some(Vec::from_iter(replicas.owner_ref(&()))),
        ..ObjectMeta::default()
    };
    let switch = ConfigMap { metadata, ..ConfigMap::default() };
    match installation.own().create(&PostParams::default(), &switch).await {
        Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(()),
        created => created.map(drop).or_cannot("create the off switch"),
    }
}

pub async fn turn_on(installation: &Installation) -> Result<()> {
    let switches = installation.own::<ConfigMap>();
    match switches.delete(&installation.named("off"), &DeleteParams::default()).await {
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(()),
        deleted => deleted.map(drop).or_cannot("delete the off switch"),
    }
}

fn follows_the_switch(replicas: &Deployment) -> bool {
    let pods = replicas.spec.iter().flat_map(|spec| &spec.template.spec);
    let containers = pods.flat_map(|pod| &pod.containers);
    let mut variables = containers.flat_map(|container| container.env.iter().flatten());
    variables.any(|variable| variable.name == VARIABLE)
}
