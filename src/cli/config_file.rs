//! The other two ways to give a flag of `serve`: a variable, and a key of the config file.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, ArgAction, ArgMatches, Args, Command};
use serde_json::{Map, Value};

use super::flags::Flags;
use crate::{
    limit::Quota,
    rules::{
        self, Glob, Rule,
        values::{count, only_keys, optional, rate},
    },
    tls::files,
};

/// The keys that are not flags.
const USER_LIMITS: &str = "user-limits";
const RULES: &str = "rules";

pub fn with_variables(serve: Command) -> Command {
    let name = |arg: &Arg| {
        Some(arg.get_long().filter(|name| *name != "check")?.to_uppercase().replace('-', "_"))
    };
    serve.mut_args(|arg| match name(&arg) {
        Some(name) => arg.env(format!("KUBE_LEVEE_{name}")).hide_env(true),
        None => arg,
    })
}

pub fn words_by_flag(matches: &ArgMatches) -> BTreeMap<String, Vec<OsString>> {
    let words = |arg: &Arg| {
        let words = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
        Some((arg.get_long()?.into(), words.map(Into::into).collect()))
    };
    Flags::augment_args(Command::new("serve")).get_arguments().filter_map(words).collect()
}

#[derive(Debug, Default)]
pub struct ConfigFile {
    /// By flag, as they would be typed.
    values: HashMap<String, Vec<String>>,
    pub user_limits: Vec<(Glob, Quota)>,
    pub rules: Vec<Arc<Rule>>,
    /// It has nothing but comments, not even `{}`.
    pub is_empty: bool,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path).context("--config")?;
        let folder = path.parent().map(PathBuf::from).unwrap_or_default();
        Self::parse(&text, &folder).with_context(|| format!("config file {}", path.display()))
    }

    pub fn as_defaults_of(&self, serve: Command) -> Command {
        serve.mut_args(|arg| match arg.get_long().and_then(|name| self.values.get(name)) {
            Some(values) => arg.default_values(values),
            None => arg,
        })
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let document: Option<Map<String, Value>> = serde_saphyr::from_str(text).map_err(|error| {
            let error = error.to_string();
            let error = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{error}; write `flag-name: value` lines in YAML, and quote a value that starts with `*` or `[`")
        })?;
        let serve = Flags::augment_args(Command::new("serve"));
        let mut file = Self { is_empty: document.is_none(), ..Self::default() };
        for (key, value) in
            document.unwrap_or_default().into_iter().filter(|(_, value)| !value.is_null())
        {
            if key == USER_LIMITS {
                file.user_limits = parse_user_limits(&value).context("`user-limits`")?;
                continue;
            }
            if key == RULES {
                file.rules = rules::parse(&value).context("`rules`")?;
                continue;
            }
            let flag =
                serve.get_arguments().find(|arg| arg.get_long() == Some(&key) && key != "config");
            let flag = flag.ok_or_else(|| unknown_key(&key, &serve))?;
            let values = words(flag, value, folder).with_context(|| format!("`{key}`"))?;
            for value in &values {
                check(&serve, &key, value)?;
            }
            file.values.insert(key, values);
        }
        Ok(file)
    }
}

fn words(flag: &Arg, value: Value, folder: &Path) -> Result<Vec<String>> {
    let items = match value {
        Value::Array(items) if matches!(flag.get_action(), ArgAction::Append) => items,
        value => vec![value],
    };
    let is_path = flag
        .get_value_names()
        .is_some_and(|names| names.iter().any(|name| name == "FILE" || name == "FOLDER"));
    let word = |item| match item {
        // As in a kubeconfig, a path is relative to the file that holds it.
        Value::String(path) if is_path && path != "-" => {
            Ok(folder.join(path).display().to_string())
        }
        Value::String(text) => Ok(text),
        Value::Bool(_) | Value::Number(_) => Ok(item.to_string()),
        _ => bail!("expected a plain value, not a list or a map"),
    };
    items.into_iter().map(word).collect()
}

/// Has the flag's own parser read the value now, while we can still say where it came from.
fn check(serve: &Command, key: &str, value: &str) -> Result<()> {
    let Err(error) = serve.clone().try_get_matches_from(["serve", &format!("--{key}={value}")])
    else {
        return Ok(());
    };
    let why = std::error::Error::source(&error).map(ToString::to_string);
    let why = why.or_else(|| {
        Some(format!("write one of: {}", error.get(clap::error::ContextKind::ValidValue)?))
    });
    bail!("`{key}`: invalid value {value:?}: {}", why.unwrap_or_default())
}

fn unknown_key(key: &str, serve: &Command) -> anyhow::Error {
    let letters = |name: &str| name.to_lowercase().replace(['-', '_'], "");
    let names = serve
        .get_arguments()
        .filter_map(Arg::get_long)
        .filter(|name| *name != "config")
        .chain([USER_LIMITS, RULES]);
    let likeness = names.map(|name| (strsim::jaro(&letters(name), &letters(key)), name));
    match likeness.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.8.., name)) => anyhow!("unknown key {key:?}; did you mean `{name}`?"),
        _ => anyhow!("unknown key {key:?}; the keys are the flags of `kube-levee serve --help`"),
    }
}

fn parse_user_limits(value: &Value) -> Result<Vec<(Glob, Quota)>> {
    let quota = |keys: &Value| {
        only_keys(keys, &["qps", "burst", "watches", "connections"])?;
        anyhow::Ok(Quota {
            qps: optional(keys, "qps", rate)?,
            burst: optional(keys, "burst", count)?,
            watches: optional(keys, "watches", count)?.map(|count| count as usize),
            connections: optional(keys, "connections", count)?.map(|count| count as usize),
        })
    };
    let users = value
        .as_object()
        .context("write `USER: {qps: N, burst: N, watches: N, connections: N}`")?;
    users
        .iter()
        .map(|(user, keys)| {
            Ok((Glob(user.clone()), quota(keys).with_context(|| format!("{user:?}"))?))
        })
        .collect()
}
