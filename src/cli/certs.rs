//! `kube-levee certs`: a serving certificate that agents trust.

use std::{
    fs,
    net::IpAddr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ArgGroup;
use http::{Method, StatusCode};
use rcgen::{DnType, KeyPair};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::flags::{parse_namespaced, parse_period};
use crate::{
    tls::{
        files,
        pki::{self, Authority, Issued},
    },
    upstream::{cluster::Cluster, kubeconfig::Choice},
};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const KUBELET_SERVING: &str = "kubernetes.io/kubelet-serving";

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("destination").required(true).multiple(true).args(["output", "secret"])))]
#[command(after_help = "Without --ca-cert or --signer, the private CA in --state-dir signs it.")]
pub struct Args {
    /// A name or address by which agents reach the proxy
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',', value_parser = pki::parse_name)]
    name: Vec<String>,

    /// Renew even if the old certificate has names that are not given
    #[arg(long)]
    drop_names: bool,

    /// Sign with this CA, such as /etc/kubernetes/pki/ca.crt
    #[arg(long, value_name = "FILE", requires = "ca_key", conflicts_with = "signer")]
    ca_cert: Option<PathBuf>,

    /// That CA's key
    #[arg(long, value_name = "FILE", requires = "ca_cert")]
    ca_key: Option<PathBuf>,

    /// Have this signer issue it, such as kubernetes.io/kubelet-serving
    #[arg(long, value_name = "NAME")]
    signer: Option<String>,

    /// Approve the request too, rather than wait for someone to
    #[arg(long, requires = "signer")]
    approve: bool,

    /// How long to wait for the signer
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_period)]
    timeout: Duration,

    /// How long the certificate lasts, if its CA or signer allows
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = parse_period)]
    duration: Duration,

    /// Write tls.crt, tls.key and ca.crt into this folder
    #[arg(long, short, value_name = "FOLDER")]
    output: Option<PathBuf>,

    /// Create or update this Secret
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_namespaced)]
    secret: Option<(String, String)>,

    /// Where the private CA is kept [default: ~/.local/state/kube-levee]
    #[arg(long, value_name = "FOLDER", env = "KUBE_LEVEE_STATE_DIR", hide_env = true)]
    state_dir: Option<PathBuf>,

    #[command(flatten)]
    cluster: Choice,
}

pub async fn run(args: Args) -> Result<()> {
    let authority = match (&args.signer, args.ca_cert.as_ref().zip(args.ca_key.as_ref())) {
        (Some(_), _) => None,
        (None, Some((certificate, key))) => Some(Authority::load(certificate, key)?),
        (None, None) => {
            Some(Authority::keep(&args.state_dir.clone().map_or_else(pki::default_state_dir, Ok)?)?)
        }
    };
    let ca = match &authority {
        Some(authority) => authority.pem.clone(),
        None => pki::to_pem(&Vec::from_iter(
            args.cluster.load()?.config.root_cert.into_iter().flatten().map(Into::into),
        )),
    };
    let certificates = files::parse_certificates(&ca).unwrap_or_default();
    let differs = |pem: &str| {
        files::parse_certificates(pem)
            .is_ok_and(|old| !old.iter().any(|old| certificates.contains(old)))
    };
    // Before anyone is asked to approve a certificate that could then not be saved.
    if let Some(folder) = &args.output {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        let other =
            files::read_text(&folder.join("ca.crt")).is_ok_and(|existing| differs(&existing));
        ensure!(!other, "{} holds another CA's ca.crt; choose another --output", folder.display());
        args.keeps_the_names_of(&files::read_text(&folder.join("tls.crt")).unwrap_or_default())?;
    }
    if let Some((namespace, name)) = &args.secret {
        let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
        let existing =
            Cluster::connect(&args.cluster).await?.send(Method::GET, &path, None).await?.json();
        let pem = |key: &str| {
            let bytes =
                BASE64_STANDARD.decode(existing["data"][key].as_str().unwrap_or_default())?;
            anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        ensure!(
            !differs(&pem("ca.crt")?),
            "the Secret {namespace}/{name} is from another CA, which agents trust; sign with that one, or delete the Secret first"
        );
        args.keeps_the_names_of(&pem("tls.crt")?)?;
    }
    let Issued { certificate, key } = match (&authority, &args.signer) {
        (Some(authority), _) => authority.issue(&args.name, args.duration)?,
        (None, signer) => args.request(signer.as_deref().unwrap_or_default()).await?,
    };

    let contents = [("ca.crt", &ca), ("tls.key", &key), ("tls.crt", &certificate)];
    if let Some(folder) = &args.output {
        for (name, text) in contents
            .into_iter()
            .filter(|(name, _)| *name != "ca.crt" || !folder.join(name).exists())
        {
            files::write_private(&folder.join(name), text)?;
        }
        eprintln!("Wrote tls.crt, tls.key and ca.crt in {}.", folder.display());
    }
    if let Some((namespace, name)) = &args.secret {
        let data = serde_json::Map::from_iter(
            contents.map(|(name, text)| (name.into(), BASE64_STANDARD.encode(text).into())),
        );
        let secret =
            json!({ "metadata": { "name": name }, "type": "kubernetes.io/tls", "data": data });
        let (cluster, secrets) = (
            Cluster::connect(&args.cluster).await?,
            format!("/api/v1/namespaces/{namespace}/secrets"),
        );
        match cluster.send(Method::POST, &secrets, Some(&secret)).await? {
            answer if answer.status == StatusCode::CONFLICT => drop(
                cluster.call(Method::PATCH, &format!("{secrets}/{name}"), Some(&secret)).await?,
            ),
            answer => ensure!(
                answer.status.is_success(),
                "cannot create the Secret: {}",
                answer.describe()
            ),
        }
        eprintln!("Wrote the Secret {namespace}/{name}.");
    }
    let end = files::parse_certificates(&certificate)?.first().and_then(pki::not_after);
    eprintln!(
        "It ends in {} days. Run this again before then; the proxy picks up the new one.",
        pki::days_until(end)
    );
    Ok(())
}

impl Args {
    /// Agents that use a name which the new certificate lacks would be cut off.
    fn keeps_the_names_of(&self, old: &str) -> Result<()> {
        let plain = |name: &String| {
            name.parse::<IpAddr>()
                .map_or_else(|_| name.to_lowercase(), |address| address.to_string())
        };
        let mut lost = files::parse_certificates(old)
            .unwrap_or_default()
            .first()
            .map(pki::names_in)
            .unwrap_or_default();
        lost.retain(|old| !self.name.iter().any(|new| plain(new) == plain(old)));
        ensure!(
            lost.is_empty() || self.drop_names,
            "the new certificate would lose the names {lost:?}; give each with --name, or pass --drop-names"
        );
        Ok(())
    }

    async fn request(&self, signer: &str) -> Result<Issued> {
        let mut params = pki::params("kube-levee", &self.name, SystemTime::now())?;
        if signer == KUBELET_SERVING {
            // That signer takes no other subject. The certificate is good for serving only.
            params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
            params.distinguished_name.push(DnType::CommonName, "system:node:kube-levee");
        }
        let (cluster, key) = (Cluster::connect(&self.cluster).await?, KeyPair::generate()?);
        let request = json!({ "metadata": { "generateName": "kube-levee-" }, "spec": {
            "signerName": signer,
            "request": BASE64_STANDARD.encode(params.serialize_request(&key)?.pem()?),
            "usages": ["digital signature", "server auth"],
            "expirationSeconds": self.duration.as_secs(),
        }});
        let created = cluster.call(Method::POST, REQUESTS, Some(&request)).await?;
        let name = created["metadata"]["name"].as_str().unwrap_or_default();
        let path = format!("{REQUESTS}/{name}");
        if self.approve {
            let approval = json!({ "status": { "conditions": [{ "type": "Approved", "status": "True", "reason": "KubeLeveeCerts" }] } });
            cluster.call(Method::PATCH, &format!("{path}/approval"), Some(&approval)).await?;
        } else {
            eprintln!("Waiting for approval: kubectl certificate approve {name}");
        }
        let signed = async {
            loop {
                let status = &cluster.call(Method::GET, &path, None).await?["status"];
                if let Some(certificate) = status["certificate"].as_str() {
                    return Ok(String::from_utf8(BASE64_STANDARD.decode(certificate)?)?);
                }
                if let Some(end) = status["conditions"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .find(|c| c["type"] == "Denied" || c["type"] == "Failed")
                {
                    bail!(
                        "the request {name} is {}: {}; choose another --signer, or use --ca-cert",
                        end["type"],
                        end["message"]
                    );
                }
                sleep(Duration::from_millis(250)).await;
            }
        };
        let certificate = timeout(self.timeout, signed).await;
        let certificate = certificate.with_context(|| {
            format!("nothing signed {name}; is it approved, and does this cluster run {signer}?")
        })??;
        Ok(Issued { certificate, key: key.serialize_pem() })
    }
}
