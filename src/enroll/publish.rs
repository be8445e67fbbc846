//! Keeping the Secrets, the ConfigMaps and the webhook's CA as they should be.

use std::{collections::BTreeSet, net::IpAddr, time::SystemTime};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::MutatingWebhookConfiguration, apps::v1::DaemonSet,
        core::v1::Secret,
    },
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::json;

use super::{
    Installation,
    addresses::Addresses,
    certificates::{Certificates, Stored},
    edits::Edits,
    installation::{is_giving_back, value_in},
    names::{BUNDLE, RELAY, SECRETS},
    redirect::ROOT_CA_CONFIG_MAP,
    writes::Writes,
};
use crate::upstream::{client::OrCannot, directory::Directory};

pub struct Publisher<'a> {
    installation: &'a Installation,
    addresses: Addresses,
}

/// The outcome of a round that got as far as the relays and the webhook need.
pub struct Published {
    pub certificates: Certificates,
    /// What went wrong besides.
    pub problem: Option<anyhow::Error>,
}

impl<'a> Publisher<'a> {
    pub fn new(installation: &'a Installation) -> Self {
        Self { installation, addresses: Addresses::default() }
    }

    /// Pods in `enrolled_namespaces` need the bundle, even if their preset is no longer chosen.
    pub async fn publish(
        &mut self,
        enrolled_namespaces: BTreeSet<String>,
        service_address: Option<IpAddr>,
    ) -> Result<Published> {
        let installation = self.installation;
        // In the reverse of the order in which a give-back deletes them.
        let old = installation.published().await?;
        let relays = installation.relays().await?;
        let settings = installation.settings().await?.context("enrolment is turned off")?;
        if !settings.without_relays {
            let relays = relays.context("the relays' DaemonSet is gone")?;
            if old.is_none() {
                let daemon_sets = Api::<DaemonSet>::all(installation.client.clone());
                let all = daemon_sets.list(&ListParams::default().labels(RELAY)).await;
                check_that_no_relays_are_older(&relays, &all.or_cannot("list DaemonSets")?.items)?;
            }
        }
        let writes = Writes { installation, may_create: !old.as_ref().is_some_and(is_giving_back) };

        let certificates = self.renew_certificates(&writes).await?;
        let cluster_ca = self.cluster_ca().await?;
        let bundle = cluster_ca.clone() + &certificates.trust_for_pods();
        let old_directory = old.as_ref().map(|old| value_in(old, Directory::ENDPOINTS));
        let old_directory: Option<Directory> =
            old_directory.and_then(|text| serde_json::from_str(text).ok());
        let old_service_address = old_directory.as_ref().and_then(|old| old.service);
        let (mut directory, mut problem) =
            self.addresses.find(installation, &settings, &cluster_ca, old_directory).await?;
        directory.service = service_address.or(old_service_address);
        let data = [
            (BUNDLE, bundle.clone()),
            (Directory::CLUSTER_CA, cluster_ca),
            (Directory::REPLICA_CA, certificates.trust_for(&certificates.replica)),
            (Directory::ENDPOINTS, serde_json::to_string_pretty(&directory)?),
        ];
        writes.write_config_map(&installation.namespace, old, data).await?;
        self.have_the_apiserver_trust(&certificates.authority).await?;

        let mut namespaces = enrolled_namespaces;
        namespaces.extend(settings.accounts().map(|(namespace, _)| namespace.to_owned()));
        // A quota in one namespace must not keep the bundle from the others.
        for namespace in namespaces {
            if let Err(error) = writes.publish_bundle(&namespace, &bundle).await {
                problem = Some(error);
            }
        }
        Ok(Published { certificates, problem })
    }

    async fn renew_certificates(&self, writes: &Writes<'_>) -> Result<Certificates> {
        let installation = self.installation;
        let names = SECRETS.map(|part| installation.named(part));
        let mut secrets: [Option<Secret>; 3] = Default::default();
        for (secret, name) in secrets.iter_mut().zip(&names) {
            *secret = installation.get(&installation.namespace, name).await?;
        }
        // A certificate that is not stored would be another one in every round.
        let can_store = writes.may_create || secrets.iter().all(Option::is_some);
        ensure!(
            can_store,
            "a Secret of ours is gone, and none is made while agents are given back"
        );
        let stored = secrets.each_ref().map(|secret| secret.as_ref().and_then(Stored::read));
        let certificates = Certificates::renew(stored, SystemTime::now())?;
        for ((name, old), stored) in names.iter().zip(secrets).zip(certificates.all()) {
            let mut new = old.clone().unwrap_or_else(|| Secret {
                metadata: writes.metadata(name),
                type_: Some("kubernetes.io/tls".into()),
                ..Secret::default()
            });
            new.data = Some(stored.to_data());
            writes.write(&installation.namespace, old, new).await?;
        }
        Ok(certificates)
    }

    async fn cluster_ca(&self) -> Result<String> {
        let namespace = &self.installation.namespace;
        let root = self.installation.get(namespace, ROOT_CA_CONFIG_MAP).await?;
        let pem = root.as_ref().map(|root| value_in(root, "ca.crt").trim_end());
        let pem = pem.filter(|pem| !pem.is_empty());
        let pem = pem.with_context(|| format!("{namespace} has no {ROOT_CA_CONFIG_MAP}"))?;
        Ok(format!("{pem}\n"))
    }

    async fn have_the_apiserver_trust(&self, authority: &Stored) -> Result<()> {
        let name = self.installation.named("enroll");
        let api = Api::<MutatingWebhookConfiguration>::all(self.installation.client.clone());
        let configuration = api.get(&name).await.or_cannot("read our webhook's configuration")?;
        let wanted = ByteString(authority.authority.clone().into_bytes());
        let mut edits = Edits::default();
        for (index, webhook) in configuration.webhooks.iter().flatten().enumerate() {
            if webhook.client_config.ca_bundle.as_ref() != Some(&wanted) {
                edits.add(&format!("webhooks/{index}/clientConfig/caBundle"), json!(wanted));
            }
        }
        let patch = edits.into_patch();
        if !patch.is_empty() {
            let patched =
                api.patch(&name, &PatchParams::default(), &Patch::<()>::Json(patch)).await;
            patched.or_cannot("set our webhook's CA")?;
        }
        Ok(())
    }
}

/// Two installations' relays would share a port, and show each other's agents the wrong CA. Ours do not
/// start until we have published.
pub fn check_that_no_relays_are_older(ours: &DaemonSet, all: &[DaemonSet]) -> Result<()> {
    let age = |one: &DaemonSet| (one.creation_timestamp(), one.namespace(), one.name_any());
    let Some((_, namespace, name)) = all.iter().map(age).find(|other| *other < age(ours)) else {
        return Ok(());
    };
    let namespace = namespace.unwrap_or_default();
    bail!("{namespace}/{name} already has the relays' port; uninstall one of the two releases")
}
