//! Keeping the Secrets, the ConfigMaps and the webhook's CA as they should be.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::try_join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::info;

use super::{
    Installation,
    api::{core_path, is_terminating, items, text},
    certificates::{Certificates, Stored},
    installation::{PUBLISHED, RELAY, SECRETS, Settings, is_giving_back},
    pod::ROOT_CA_CONFIG_MAP,
    sightings::Sightings,
    webhook::Webhook,
};
use crate::{
    tls::pki::Issued,
    upstream::directory::{Apiserver, Directory, Replica},
};

pub struct Publisher<'a> {
    installation: &'a Installation,
    webhook: &'a Webhook,
    sightings: Sightings,
    /// Not during a give-back, which is about to delete all that we make.
    may_create: bool,
}

impl<'a> Publisher<'a> {
    pub fn new(installation: &'a Installation, webhook: &'a Webhook) -> Self {
        Self { installation, webhook, sightings: Sightings::default(), may_create: false }
    }

    pub async fn publish(&mut self) -> Result<()> {
        let Installation { api, namespace, .. } = self.installation;
        // In the reverse of the order in which a give-back deletes them.
        let published = api.get(&self.installation.published_path(namespace)).await?;
        let relays = api.get(&self.installation.relays_path()).await?;
        let (Some(relays), Some(settings)) = (relays, self.installation.settings().await?) else {
            return Ok(());
        };
        if published.is_none() {
            let all = api.list("/apis/apps/v1/daemonsets", &[("labelSelector", RELAY)]).await?;
            check_that_no_relays_are_older(&relays, &all)?;
        }
        self.may_create = !published.as_ref().is_some_and(is_giving_back);

        let certificates = self.renew_certificates().await?;
        let root = api.get(&core_path(namespace, "configmaps", ROOT_CA_CONFIG_MAP)).await?;
        let root =
            root.with_context(|| format!("{namespace} has no ConfigMap {ROOT_CA_CONFIG_MAP}"))?;
        let cluster_ca = text(&root["data"]["ca.crt"]).trim_end().to_owned() + "\n";
        let bundle = cluster_ca.clone() + &certificates.trust_for(&certificates.relay);
        let directory = Directory {
            replicas: self.replicas(&settings).await?,
            apiservers: self.apiservers(&settings, published.as_ref()).await?,
            departed: self.sightings.departed(),
        };
        let own = json!({
            "ca.crt": bundle,
            Directory::CLUSTER_CA: cluster_ca,
            Directory::REPLICA_CA: certificates.trust_for(&certificates.replica),
            Directory::ENDPOINTS: serde_json::to_string_pretty(&directory)?,
        });
        self.write(&self.installation.published_path(namespace), published, json!({ "data": own }))
            .await?;
        self.webhook.use_authority(&certificates.authority).await?;

        let others = BTreeSet::from_iter(settings.accounts().map(|(namespace, _)| namespace));
        for other in others.into_iter().filter(|other| other != namespace) {
            if api
                .get(&format!("/api/v1/namespaces/{other}"))
                .await?
                .is_some_and(|found| !is_terminating(&found))
            {
                let path = self.installation.published_path(other);
                self.write(&path, api.get(&path).await?, json!({ "data": { "ca.crt": bundle } }))
                    .await?;
            }
        }
        Ok(())
    }

    async fn renew_certificates(&self) -> Result<Certificates> {
        let paths = SECRETS.map(|part| self.installation.secret_path(part));
        let secrets =
            try_join_all(paths.iter().map(|path| self.installation.api.get(path))).await?;
        let stored = [0, 1, 2].map(|at| secrets[at].as_ref().and_then(stored_in));
        let certificates = Certificates::renew(stored, SystemTime::now())?;
        for ((path, old), Stored { pair, authority }) in
            paths.iter().zip(secrets).zip(certificates.all())
        {
            let [certificate, key, authority] =
                [&pair.certificate, &pair.key, authority].map(|pem| BASE64_STANDARD.encode(pem));
            let data = json!({ "tls.crt": certificate, "tls.key": key, "ca.crt": authority });
            self.write(path, old, json!({ "type": "kubernetes.io/tls", "data": data })).await?;
        }
        Ok(certificates)
    }

    /// Ready or not: each relay judges that for itself.
    async fn replicas(&self, settings: &Settings) -> Result<Vec<Replica>> {
        let Installation { api, namespace, .. } = self.installation;
        let query = [("labelSelector", &*settings.replica_selector), ("resourceVersion", "0")];
        let replica = |pod: &Value| {
            let ports =
                items(&pod["spec"]["containers"]).flat_map(|container| items(&container["ports"]));
            let port = ports.clone().find(|port| port["name"] == "https")?;
            let address = address(&pod["status"]["podIP"], &port["containerPort"])?;
            let has_ended = matches!(text(&pod["status"]["phase"]), "Failed" | "Succeeded");
            (!has_ended).then(|| Replica { name: text(&pod["spec"]["nodeName"]).into(), address })
        };
        let pods = api.list(&core_path(namespace, "pods", ""), &query).await?;
        Ok(Vec::from_iter(BTreeSet::from_iter(pods.iter().filter_map(replica))))
    }

    async fn apiservers(
        &mut self,
        settings: &Settings,
        published: Option<&Value>,
    ) -> Result<Vec<Apiserver>> {
        if !settings.upstreams.is_empty() {
            return Ok(settings
                .upstreams
                .iter()
                .map(|url| Apiserver { url: url.clone(), address: None })
                .collect());
        }
        if self.sightings.is_empty() {
            let old = published.and_then(|map| {
                serde_json::from_str::<Directory>(text(&map["data"][Directory::ENDPOINTS])).ok()
            });
            self.sightings.note(old.into_iter().flat_map(|old| old.apiservers), Instant::now());
        }
        let path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        let query = [("labelSelector", "kubernetes.io/service-name=kubernetes")];
        let slices = self.installation.api.list(path, &query).await?;
        self.sightings.note(slices.iter().flat_map(apiservers_in), Instant::now());
        ensure!(
            !self.sightings.is_empty(),
            "the `kubernetes` Service has no addresses; set `upstreams`"
        );
        Ok(self.sightings.all())
    }

    /// Gives the object at `path` the data of `new`, unless it has them. `old` is that object as last read.
    async fn write(&self, path: &str, old: Option<Value>, mut new: Value) -> Result<()> {
        let Installation { api, name: installation, .. } = self.installation;
        let (collection, name) = path.rsplit_once('/').unwrap_or_default();
        match old {
            Some(mut old) if old["data"] != new["data"] => {
                old["data"] = new["data"].take();
                api.send(Method::PUT, path, Some(&old)).await?;
            }
            None if self.may_create => {
                new["metadata"] = json!({ "name": name, "labels": { PUBLISHED: installation } });
                api.send(Method::POST, collection, Some(&new)).await?;
            }
            _ => return Ok(()),
        }
        info!(path, "published");
        Ok(())
    }
}

/// Two installations' relays would share a port, and show each other's agents the wrong CA. Ours do not
/// start until we have published.
pub(super) fn check_that_no_relays_are_older(ours: &Value, all: &[Value]) -> Result<()> {
    let age = |relays: &Value| {
        ["creationTimestamp", "namespace", "name"]
            .map(|key| text(&relays["metadata"][key]).to_owned())
    };
    match all.iter().map(age).find(|other| *other < age(ours)) {
        Some([_, namespace, name]) => bail!(
            "{namespace}/{name} already has the relays' port; uninstall one of the two releases"
        ),
        None => Ok(()),
    }
}

fn apiservers_in(slice: &Value) -> impl Iterator<Item = Apiserver> {
    let hosts = items(&slice["endpoints"]).flat_map(|endpoint| items(&endpoint["addresses"]));
    hosts.filter_map(|host| address(host, &slice["ports"][0]["port"])).map(|address| Apiserver {
        // Every apiserver's certificate has this name, while few have its address.
        url: format!("https://kubernetes.default.svc:{}", address.port()),
        address: Some(address),
    })
}

fn stored_in(secret: &Value) -> Option<Stored> {
    let pem =
        |key| String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?).ok();
    Some(Stored {
        pair: Issued { certificate: pem("tls.crt")?, key: pem("tls.key")? },
        authority: pem("ca.crt")?,
    })
}

fn address(host: &Value, port: &Value) -> Option<SocketAddr> {
    Some(SocketAddr::new(text(host).parse::<IpAddr>().ok()?, port.as_u64()?.try_into().ok()?))
}
