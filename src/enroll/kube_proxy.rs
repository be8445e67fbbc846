//! kube-proxy takes its address from a kubeconfig, which `kubeadm upgrade` rewrites. `--master`
//! overrides that address, and leaves the kubeconfig's CA and token as they are. No I/O.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    api::{items, text},
    decision::Skip,
    installation::{RELAY_HOST, RELAY_PORT},
    pod::{ACCOUNT_FOLDER, words},
};

/// The data of a pod's ConfigMaps, by their names.
pub type Files = BTreeMap<String, Value>;

pub fn redirect(spec: &mut Value, files: &Files) -> Result<(), Skip> {
    let is_kube_proxy =
        |container: &Value| text(&container["command"][0]).rsplit('/').next() == Some("kube-proxy");
    let at = items(&spec["containers"]).position(is_kube_proxy).ok_or(Skip::Wrapped)?;
    let container = &spec["containers"][at];
    let read =
        |path: &str| read_yaml(spec, container, files, path).ok_or(Skip::KubeconfigUnreadable);
    // With `--config`, kube-proxy ignores `--kubeconfig`.
    let kubeconfig = match flag(container, "--config") {
        Some(config) => text(&read(config)?["clientConnection"]["kubeconfig"]).to_owned(),
        None => flag(container, "--kubeconfig").unwrap_or_default().to_owned(),
    };
    if kubeconfig.is_empty() {
        // It then goes by the variables, unless it has `--master`, with which it sends no token.
        return flag(container, "--master")
            .map_or(Ok(()), |_| Err(Skip::OwnAddress("master".into())));
    }
    if !uses_the_service_account(&read(&kubeconfig)?) {
        return Err(Skip::KubeconfigUnusual);
    }
    // Of a repeated flag, the last counts.
    let master = json!(format!("--master=https://{RELAY_HOST}:{RELAY_PORT}"));
    spec["containers"][at]["args"] = items(&container["args"]).cloned().chain([master]).collect();
    Ok(())
}

/// The last value of a flag, written with `=` or as the next word.
fn flag<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    let pairs = words(container).zip(words(container).skip(1).chain([""]));
    pairs
        .filter_map(|(word, next)| {
            if word == name { Some(next) } else { word.strip_prefix(name)?.strip_prefix('=') }
        })
        .last()
}

/// A file as the container sees it, if it is a key of a ConfigMap that is mounted whole.
fn read_yaml(spec: &Value, container: &Value, files: &Files, path: &str) -> Option<Value> {
    let (folder, key) = path.rsplit_once('/')?;
    let mounted_at = |path: &str| {
        items(&container["volumeMounts"])
            .find(|mount| text(&mount["mountPath"]).trim_end_matches('/') == path)
    };
    let mount = mounted_at(folder)
        .filter(|mount| mount["subPath"].is_null() && mounted_at(path).is_none())?;
    let source =
        &items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"])?["configMap"];
    let data = files.get(text(&source["name"])).filter(|_| source["items"].is_null())?;
    serde_saphyr::from_str(data[key].as_str()?).ok()
}

fn uses_the_service_account(kubeconfig: &Value) -> bool {
    let named =
        |list: &str, name: &Value| items(&kubeconfig[list]).find(|entry| entry["name"] == *name);
    let Some(context) = named("contexts", &kubeconfig["current-context"]) else { return false };
    let cluster = named("clusters", &context["context"]["cluster"])
        .and_then(|entry| entry["cluster"].as_object());
    let user = named("users", &context["context"]["user"]).map(|entry| &entry["user"]);
    let is_usual = |(key, value): (&String, &Value)| {
        key == "server"
            || (key == "certificate-authority" && *value == format!("{ACCOUNT_FOLDER}/ca.crt"))
    };
    cluster.is_some_and(|cluster| {
        cluster.contains_key("certificate-authority") && cluster.iter().all(is_usual)
    }) && user == Some(&json!({ "tokenFile": format!("{ACCOUNT_FOLDER}/token") }))
}
