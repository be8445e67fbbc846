//! kube-proxy takes its address from a kubeconfig, which `kubeadm upgrade` rewrites. `--master`
//! overrides that address, and leaves the kubeconfig's CA and token as they are. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Container, PodSpec};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    edits::Edits,
    names::{RELAY_HOST, RELAY_PORT},
    redirect::{ACCOUNT_FOLDER, words},
    skip::Skip,
};

pub const ACCOUNT: &str = "kube-proxy";

/// By their names.
pub type ConfigMaps = BTreeMap<String, ConfigMap>;

pub fn redirect(spec: &PodSpec, config_maps: &ConfigMaps, edits: &mut Edits) -> Result<(), Skip> {
    let mut containers = spec.containers.iter().enumerate();
    let (index, container) = containers.find(|(_, one)| is_kube_proxy(one)).ok_or(Skip::Wrapped)?;
    let file = |path| mounted_file(spec, container, config_maps, path);

    // With `--config`, kube-proxy ignores `--kubeconfig`.
    let kubeconfig_path = match flag(container, "--config") {
        Some(path) => {
            let config: ProxyConfig = parse(file(path)).ok_or(Skip::KubeconfigUnreadable)?;
            config.client_connection.kubeconfig
        }
        None => flag(container, "--kubeconfig").unwrap_or_default().to_owned(),
    };
    if kubeconfig_path.is_empty() {
        // It then goes by the variables, unless it has `--master`, with which it sends no token.
        return match flag(container, "--master") {
            Some(_) => Err(Skip::OwnAddress("master")),
            None => Ok(()),
        };
    }
    let kubeconfig = file(&kubeconfig_path).ok_or(Skip::KubeconfigUnreadable)?;
    if !parse(Some(kubeconfig)).is_some_and(Kubeconfig::uses_the_service_account) {
        return Err(Skip::KubeconfigUnusual);
    }
    let args = format!("spec/containers/{index}/args");
    if container.args.is_none() {
        edits.add(&args, Vec::<String>::new());
    }
    // Of a repeated flag, the last counts.
    edits.add(&format!("{args}/-"), format!("--master=https://{RELAY_HOST}:{RELAY_PORT}"));
    Ok(())
}

fn is_kube_proxy(container: &Container) -> bool {
    let program = container.command.iter().flatten().next();
    program.is_some_and(|path| path.rsplit('/').next() == Some("kube-proxy"))
}

/// The last value of a flag, written with `=` or as the next word.
fn flag<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    let next_words = words(container).skip(1).chain([""]);
    let values = words(container).zip(next_words).filter_map(|(word, next)| {
        if word == name { Some(next) } else { word.strip_prefix(name)?.strip_prefix('=') }
    });
    values.last()
}

/// A file as the container sees it, if it is a key of a ConfigMap that is mounted whole.
fn mounted_file<'a>(
    spec: &PodSpec,
    container: &Container,
    config_maps: &'a ConfigMaps,
    path: &str,
) -> Option<&'a str> {
    let mounted_at = |path: &str| {
        let mut mounts = container.volume_mounts.iter().flatten();
        mounts.find(|mount| mount.mount_path.trim_end_matches('/') == path)
    };
    let (folder, key) = path.rsplit_once('/')?;
    let mount = mounted_at(folder)?;
    let volume = spec.volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
    let source = volume.config_map.as_ref()?;
    if mount.sub_path.is_some() || source.items.is_some() || mounted_at(path).is_some() {
        return None;
    }
    Some(config_maps.get(&source.name)?.data.as_ref()?.get(key)?)
}

fn parse<T: DeserializeOwned>(yaml: Option<&str>) -> Option<T> {
    serde_saphyr::from_str(yaml?).ok()
}

#[derive(Deserialize)]
struct ProxyConfig {
    #[serde(default, rename = "clientConnection")]
    client_connection: ClientConnection,
}

#[derive(Default, Deserialize)]
struct ClientConnection {
    #[serde(default)]
    kubeconfig: String,
}

/// kube's own type would not show us a key that it does not know, and any such key is a doubt.
#[derive(Deserialize)]
struct Kubeconfig {
    #[serde(default, rename = "current-context")]
    current_context: String,
    contexts: Vec<KubeconfigEntry>,
    clusters: Vec<KubeconfigEntry>,
    users: Vec<KubeconfigEntry>,
}

#[derive(Deserialize)]
struct KubeconfigEntry {
    #[serde(default)]
    name: String,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    keys: BTreeMap<String, serde_json::Value>,
}

impl Kubeconfig {
    fn uses_the_service_account(self) -> bool {
        let Some((cluster, user)) = self.current() else { return false };
        let names_file = |entry: &KubeconfigEntry, key: &str, file: &str| {
            entry.keys.get(key).is_some_and(|path| *path == format!("{ACCOUNT_FOLDER}/{file}"))
        };
        names_file(cluster, "certificate-authority", "ca.crt")
            && cluster.keys.keys().all(|key| key == "server" || key == "certificate-authority")
            && names_file(user, "tokenFile", "token")
            && user.keys.len() == 1
    }

    /// The cluster and the user of the current context.
    fn current(&self) -> Option<(&KubeconfigEntry, &KubeconfigEntry)> {
        let context = self.contexts.iter().find(|entry| entry.name == self.current_context)?;
        let cluster = context.keys.get("cluster")?;
        let user = context.keys.get("user")?;
        let cluster = self.clusters.iter().find(|entry| *cluster == entry.name)?;
        let user = self.users.iter().find(|entry| *user == entry.name)?;
        Some((cluster, user))
    }
}
