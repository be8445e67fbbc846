//! Finding and reading a kubeconfig the way kubectl does.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    Config,
    config::{ExecConfig, Kubeconfig},
};

use crate::{file_follower::FileDigests, tls::files};

/// Which kubeconfig, and which of its contexts.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Choice {
    /// The kubeconfig to use [default: as kubectl, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use [default: its current context]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    /// Where it came from, for messages.
    pub origin: String,
    /// Every file that it depends on.
    pub files_read: FileDigests,
}

impl Choice {
    pub fn load(&self) -> Result<Loaded> {
        let paths = self.paths();
        let mut files_read = FileDigests::default();
        paths.iter().for_each(|path| files_read.add(path));
        let (config, origin) = if paths.is_empty() {
            ensure!(
                self.context.is_none(),
                "--context needs a kubeconfig; pass --kubeconfig or set KUBECONFIG"
            );
            let config = Config::incluster().context(
                "found no kubeconfig and no pod service account; pass --kubeconfig or set KUBECONFIG",
            )?;
            (config, "the pod's service account".to_owned())
        } else {
            let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
            let origin = format!("kubeconfig {}", names.join(", "));
            (self.resolve(&paths, &mut files_read).with_context(|| origin.clone())?, origin)
        };
        let user = &config.auth_info;
        for path in
            [&user.token_file, &user.client_certificate, &user.client_key].into_iter().flatten()
        {
            files_read.add(path.as_ref());
        }
        Ok(Loaded { config, origin, files_read })
    }

    fn paths(&self) -> Vec<PathBuf> {
        if let Some(path) = &self.kubeconfig {
            return vec![path.clone()];
        }
        let candidates = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => env::split_paths(&list).collect(),
            None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
        };
        // kubectl passes over missing files, unless one was named by flag.
        candidates.into_iter().filter(|path| path.exists()).collect()
    }

    fn resolve(&self, paths: &[PathBuf], files_read: &mut FileDigests) -> Result<Config> {
        let mut merged = Kubeconfig::default();
        for path in paths {
            merged = merged.merge(read(path)?)?;
        }
        let known: Vec<_> = merged.contexts.iter().map(|context| context.name.as_str()).collect();
        let known = known.join(", ");
        let Some(name) = self.context.clone().or(merged.current_context.take()) else {
            bail!("`current-context` is not set; set it or pass --context (it has: {known})");
        };
        let context = merged.contexts.iter().find(|context| context.name == name);
        let Some(context) = context.and_then(|named| named.context.as_ref()) else {
            bail!(
                "no context is named `{name}`; fix `current-context` or --context (it has: {known})"
            );
        };
        if let Some(user) = context.user.as_ref().filter(|user| !user.is_empty()) {
            let defined = merged.auth_infos.iter().any(|named| named.name == *user);
            ensure!(defined, "context `{name}` names the user `{user}`; add it under `users`");
        }
        let cluster = merged.clusters.iter_mut().find(|cluster| cluster.name == context.cluster);
        let Some(cluster) = cluster.and_then(|named| named.cluster.as_mut()) else {
            bail!(
                "context `{name}` names the cluster `{}`; add it under `clusters`",
                context.cluster
            );
        };
        let server =
            cluster.server.as_mut().context("the cluster has no `server`; add its https URL")?;
        if !server.contains("://") {
            server.insert_str(0, "https://");
        }
        match (&cluster.certificate_authority_data, cluster.certificate_authority.take()) {
            (Some(data), _) => {
                check_inline_certificates(data).context("`certificate-authority-data`")?
            }
            (None, Some(path)) => {
                files_read.add(path.as_ref());
                files::read_certificates(path.as_ref()).context("`certificate-authority`")?;
                cluster.certificate_authority_data = Some(inline(path.as_ref())?);
            }
            (None, None) => {}
        }
        merged.current_context = Some(name);
        Ok(Config::try_from(merged)?)
    }
}

fn read(path: &Path) -> Result<Kubeconfig> {
    let mut kubeconfig = Kubeconfig::from_yaml(&files::read_text(path)?).map_err(|error| {
        // The parser goes on to quote the lines around the fault, which may hold a credential.
        let error = format!("{:#}", anyhow!(error)).replace("error: ", "");
        anyhow!("{}; fix the YAML of {}", error.lines().next().unwrap_or_default(), path.display())
    })?;
    kubeconfig.current_context.take_if(|name| name.is_empty());
    // Paths are relative to the file that holds them, and an empty one is unset.
    let folder = std::path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
    let anchor = |path: &mut Option<String>| {
        let relative = path.take().filter(|path| !path.is_empty());
        *path = relative.map(|path| folder.join(path).display().to_string());
    };
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        anchor(&mut cluster.certificate_authority);
    }
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        anchor(&mut user.client_certificate);
        anchor(&mut user.client_key);
        anchor(&mut user.token_file);
        if let Some(exec) = &mut user.exec
            && exec.command.as_ref().is_some_and(|command| command.contains('/'))
        {
            anchor(&mut exec.command);
        }
    }
    Ok(kubeconfig)
}

/// Names a plugin that is not installed. kube would report only that some file is missing.
pub fn check_plugin(plugin: &ExecConfig) -> Result<()> {
    let command = plugin.command.as_deref().context("the user's `exec` has no `command`")?;
    let own_path = plugin
        .env
        .iter()
        .flatten()
        .find(|variable| variable.get("name").is_some_and(|name| name == "PATH"));
    let folders = own_path
        .and_then(|variable| variable.get("value"))
        .map(Into::into)
        .or_else(|| env::var_os("PATH"));
    // A command that is a path replaces the folder.
    let exists = folders.is_none_or(|folders| {
        env::split_paths(&folders).any(|folder| folder.join(command).exists())
    });
    let remedy =
        plugin.install_hint.as_deref().map_or("install it, or fix its `command`", str::trim);
    let remedy = remedy.replace(|c: char| c.is_control() && c != '\n', " ");
    ensure!(exists, "the `exec` plugin {command:?} was not found; {remedy}");
    Ok(())
}

fn check_inline_certificates(data: &str) -> Result<()> {
    let data: String = data.split_whitespace().collect();
    let pem = BASE64_STANDARD
        .decode(data)
        .map_err(|_| anyhow!("not base64; encode the PEM with `base64 -w0`"))?;
    files::parse_certificates(&String::from_utf8_lossy(&pem))?;
    Ok(())
}

/// A file's text as the value of a `-data` field.
pub fn inline(path: &Path) -> Result<String> {
    Ok(BASE64_STANDARD.encode(files::read_text(path)?))
}
