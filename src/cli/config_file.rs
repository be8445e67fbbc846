//! The other two ways to give a flag of `serve`: a variable, and a key of the config file.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command};
use serde::Deserialize;
use serde_json::{Map, Value};
use serde_saphyr::UserMessageFormatter;

use super::flags::Flags;
use crate::{
    limit::Quota,
    rules::{
        self, Glob, Rule,
        values::{PerSecond, WholeNumber, read_map},
    },
    tls::files,
};

/// The keys that are not flags.
const USER_LIMITS: &str = "user-limits";
const RULES: &str = "rules";

pub fn with_variables(serve: Command) -> Command {
    serve.mut_args(|arg| {
        let Some(flag) = arg.get_long().filter(|flag| *flag != "check") else { return arg };
        let variable = format!("KUBE_LEVEE_{}", flag.to_uppercase().replace('-', "_"));
        arg.env(variable).hide_env(true)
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
        let document = read_yaml(text)?;
        let serve = Flags::augment_args(Command::new("serve"));
        let mut file = Self { is_empty: document.is_none(), ..Self::default() };
        for (key, value) in document.unwrap_or_default() {
            if value.is_null() {
                continue;
            }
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

/// Gives `None` if the text has nothing but comments.
fn read_yaml(text: &str) -> Result<Option<Map<String, Value>>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // `007` is the name of a namespace, not the number 7.
        leading_zero_numbers_as_strings: true,
        // Many rules may share one `match`. The other limits still bound what aliases expand to.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    // This passes over empty documents, such as the one after a last line of `---`.
    let documents = serde_saphyr::from_multiple_with_options(text, options);
    let mut documents = documents.map_err(|error| {
        anyhow!(
            "{}; write `flag-name: value` lines in YAML, and quote a value that starts with `*` or `[`",
            error.render_with_formatter(&UserMessageFormatter)
        )
    })?;
    ensure!(documents.len() <= 1, "it has several YAML documents; remove the `---` between them");
    Ok(documents.pop())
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
    let likenesses = names.map(|name| (strsim::jaro(&letters(name), &letters(key)), name));
    match likenesses.max_by(|(one, _), (other, _)| one.total_cmp(other)) {
        Some((0.8.., name)) => anyhow!("unknown key {key:?}; did you mean `{name}`?"),
        _ => anyhow!("unknown key {key:?}; the keys are the flags of `kube-levee serve --help`"),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map of `qps`, `burst`, `watches` and `connections`")]
struct WrittenQuota {
    qps: Option<PerSecond>,
    burst: Option<WholeNumber>,
    watches: Option<WholeNumber>,
    connections: Option<WholeNumber>,
}

fn parse_user_limits(value: &Value) -> Result<Vec<(Glob, Quota)>> {
    let users = value
        .as_object()
        .context("write `USER: {qps: N, burst: N, watches: N, connections: N}`")?;
    let mut limits = Vec::new();
    for (user, keys) in users {
        let written: WrittenQuota = read_map(keys).with_context(|| format!("{user:?}"))?;
        let quota = Quota {
            qps: written.qps.map(|PerSecond(qps)| qps),
            burst: written.burst.map(|WholeNumber(burst)| burst),
            watches: written.watches.map(|WholeNumber(count)| count as usize),
            connections: written.connections.map(|WholeNumber(count)| count as usize),
        };
        limits.push((Glob(user.clone()), quota));
    }
    Ok(limits)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::request::RequestInfo,
        rules::{Attributes, Rules},
    };

    fn read(text: &str) -> Result<ConfigFile> {
        ConfigFile::parse(text, Path::new(""))
    }

    #[test]
    fn a_name_keeps_its_leading_zeros_and_a_number_keeps_its_value() {
        for namespaces in ["[007]", "007"] {
            let rule =
                format!("{{name: 01, match: {{namespaces: {namespaces}}}, limit: {{qps: 05}}}}");
            let file = read(&format!("rules: [{rule}]")).unwrap();
            assert_eq!(file.rules[0].name, "01");
            assert_eq!(file.rules[0].limit.unwrap().qps, 5.0);
            let rules = Rules::new(file.rules);
            let matches = |namespace| {
                let info = RequestInfo { namespace, ..RequestInfo::default() };
                !rules.effects_on(&Attributes { info, ..Attributes::default() }).is_empty()
            };
            assert_eq!(["007", "7", "7.0"].map(matches), [true, false, false]);
        }
    }

    #[test]
    fn an_empty_document_is_passed_over_and_a_second_one_is_refused() {
        assert_eq!(read("client-qps: 5\n---\n").unwrap().values["client-qps"], ["5"]);
        assert!(read("---\n# gone\n---").unwrap().is_empty);
        assert!(!read("{}\n---").unwrap().is_empty);
        let error = read("client-qps: 5\n---\nclient-burst: 5").unwrap_err();
        assert!(error.to_string().contains("several YAML documents"), "{error}");
    }

    #[test]
    fn many_rules_may_share_one_anchor() {
        let mut text = String::from("rules:\n- {name: r, match: &all {users: a}, reject: true}\n");
        for number in 0..120 {
            text += &format!("- {{name: r{number}, match: *all, reject: true}}\n");
        }
        assert_eq!(read(&text).unwrap().rules.len(), 121);
    }

    #[test]
    fn aliases_cannot_expand_without_limit() {
        let mut text = String::from("a0: &a0 [x]\n");
        for level in 0..12 {
            let items = vec![format!("*a{level}"); 10].join(", ");
            text += &format!("a{0}: &a{0} [{items}]\n", level + 1);
        }
        assert!(read_yaml(&text).is_err());
    }
}
