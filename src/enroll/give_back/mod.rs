//! Leaving: every enrolled pod is replaced by one that is not, and only then do the relays go.
//!
//! On a large cluster that takes hours, which no Helm hook can wait. So an annotation says that we
//! are leaving, and `enroll` replaces pods for as long as it is there. The command that the hook
//! runs does the same, in case `enroll` is gone, and it alone removes anything.

pub mod plan;
mod removal;
pub mod replacer;

use std::time::Duration;

use anyhow::{Result, bail};
use http::StatusCode;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Secret, Service},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use self::{removal::Rights, replacer::Replacer};
use super::{
    Installation,
    fleet::{WatchedFleet, list_enrolled},
    health::EnrollHealth,
    installation::{Namespaced, is_giving_back},
    names::{GIVING_BACK, PUBLISHED, SECRETS, SERVICE_PART},
    webhook::MAX_DECISION_TIME,
};
use crate::{
    retry::Backoff,
    upstream::client::{OrCannot, has_status},
};

const STEP_INTERVAL: Duration = Duration::from_secs(1);

/// A pod that the webhook was deciding on as the give-back began has been created by then.
const LAST_ENROLMENT: Duration = MAX_DECISION_TIME.saturating_add(Duration::from_secs(2));

/// `enroll`'s part. It looks for the annotation at each `interval`, and never ends.
pub async fn follow(
    installation: &Installation,
    fleet: &WatchedFleet,
    health: &EnrollHealth,
    interval: Duration,
) {
    let mut replacer = None;
    loop {
        let stepped = match installation.published().await {
            Ok(Some(published)) if is_giving_back(&published) => {
                let replacer = replacer
                    .get_or_insert_with(|| Replacer::new(installation, fleet, Rights::DeleteOnly));
                replacer.step(Some(published)).await.map(drop)
            }
            Ok(_) => {
                replacer = None;
                Ok(())
            }
            Err(error) => Err(error),
        };
        health.note("give agents back", stepped.err());
        sleep(if replacer.is_some() { STEP_INTERVAL } else { interval }).await;
    }
}

/// The command. It can be run again after any failure, and goes on where it was.
pub async fn run(installation: &Installation, time_limit: Duration) -> Result<()> {
    let Installation { namespace, name, .. } = installation;
    let mut waits_for = String::from("an apiserver");
    let ending = timeout(time_limit, until_given_back(installation, &mut waits_for)).await;
    match ending {
        Ok(GiveBackEnding::GivenBack) => remove_relays(installation).await,
        Ok(GiveBackEnding::CalledOff) => {
            bail!("the give-back was called off, so nothing was removed")
        }
        Err(_) => bail!(
            "not every agent has been given back in {time_limit:?}, so nothing was removed, and the \
             relays go on working.\n\
             It is waiting for {waits_for}.\n\
             While {name}-enroll runs, the give-back goes on by itself, and its log shows how far it \
             is. When it is done, run the same command again.\n\
             To stay enrolled instead, run `kubectl -n {namespace} annotate configmap {name}-relay \
             {GIVING_BACK}-`. After `helm uninstall`, also run `helm rollback` to the last revision \
             in `helm history`."
        ),
    }
}

enum GiveBackEnding {
    GivenBack,
    CalledOff,
}

async fn until_given_back(installation: &Installation, waits_for: &mut String) -> GiveBackEnding {
    let fleet = WatchedFleet::start(installation);
    let mut replacer = Replacer::new(installation, &fleet, Rights::MayEvict);
    let mut backoff = Backoff::new(STEP_INTERVAL, 2 * STEP_INTERVAL);
    while let Err(error) = announce(installation).await {
        *waits_for = format!("the end of this failure: {error:#}");
        warn!("{error:#}");
        backoff.pause().await;
    }
    let no_more_enrolments = Instant::now() + LAST_ENROLMENT;
    loop {
        sleep(STEP_INTERVAL).await;
        let step = async {
            let published = installation.published().await?;
            if published.as_ref().is_some_and(|published| !is_giving_back(published)) {
                return Ok(Some(GiveBackEnding::CalledOff));
            }
            if let Some(left) = replacer.step(published).await? {
                *waits_for = left;
                return Ok(None);
            }
            *waits_for = "pods that were being enrolled as it began".into();
            let is_done =
                Instant::now() > no_more_enrolments && none_is_enrolled(installation).await?;
            anyhow::Ok(is_done.then_some(GiveBackEnding::GivenBack))
        };
        match step.await {
            Ok(Some(ending)) => return ending,
            Ok(None) => {}
            Err(error) => {
                *waits_for = format!("the end of this failure: {error:#}");
                warn!("{error:#}");
            }
        }
    }
}

/// Without the ConfigMap, the webhook enrols nothing either.
async fn announce(installation: &Installation) -> Result<()> {
    let published = installation.published().await?;
    let Some(mut published) = published.filter(|found| !is_giving_back(found)) else {
        return Ok(());
    };
    published.annotations_mut().insert(GIVING_BACK.into(), "[]".into());
    let api = installation.own::<ConfigMap>();
    let written = api.replace(&published.name_any(), &PostParams::default(), &published).await;
    written.map(drop).or_cannot("stop the enrolment")
}

/// A watch can lag, so the last word is a consistent list's.
async fn none_is_enrolled(installation: &Installation) -> Result<bool> {
    let left = list_enrolled(installation).await?;
    Ok(left.iter().all(|pod| pod.is_terminating || pod.has_ended))
}

/// Our own ConfigMap goes last, since its annotation keeps the others from being made again.
async fn remove_relays(installation: &Installation) -> Result<()> {
    let own_namespace = &installation.namespace;
    let name = installation.named("relay");
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let config_maps = Api::<ConfigMap>::all(installation.client.clone());
    let config_maps = config_maps.list(&named).await.or_cannot("list our ConfigMaps")?;

    // Without its settings, `enroll` makes nothing again.
    remove::<ConfigMap>(installation, own_namespace, &installation.named("enroll")).await?;
    remove::<DaemonSet>(installation, own_namespace, &name).await?;
    // Its EndpointSlices go with it.
    remove::<Service>(installation, own_namespace, &installation.named(SERVICE_PART)).await?;
    for part in SECRETS {
        remove::<Secret>(installation, own_namespace, &installation.named(part)).await?;
    }
    for config_map in config_maps {
        let namespace = config_map.namespace().unwrap_or_default();
        let is_ours = config_map.labels().get(PUBLISHED) == Some(&installation.name);
        if is_ours && namespace != *own_namespace {
            remove::<ConfigMap>(installation, &namespace, &name).await?;
        }
    }
    remove::<ConfigMap>(installation, own_namespace, &name).await?;
    info!(
        "every agent has been given back, and the relays are removed. If Helm says that it kept the \
         DaemonSet {name}, it means only that it was not the one to delete it"
    );
    Ok(())
}

async fn remove<K: Namespaced>(
    installation: &Installation,
    namespace: &str,
    name: &str,
) -> Result<()> {
    let kind = K::kind(&());
    match installation.api_in::<K>(namespace).delete(name, &DeleteParams::default()).await {
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => return Ok(()),
        deleted => deleted.map(drop).or_cannot(format!("delete the {kind} {namespace}/{name}"))?,
    }
    info!(%kind, namespace, name, "removed");
    Ok(())
}
