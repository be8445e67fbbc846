//! `kube-levee certs`: a serving certificate that agents trust.

use std::{
    fs,
    net::IpAddr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use clap::ArgGroup;
use http::StatusCode;
use k8s_openapi::{
    ByteString,
    api::{
        certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
        core::v1::Secret,
    },
};
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
};
use rcgen::{DnType, KeyPair};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::flags::{parse_namespaced, parse_period};
use crate::{
    tls::{
        files,
        pki::{self, Authority, Issued},
    },
    upstream::{
        client::{self, OrCannot},
        kubeconfig::Choice,
    },
};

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
        let secrets = args.secrets_in(namespace).await?;
        let existing = match secrets.get_opt(name).await {
            // The right to create it is enough.
            Err(error) if client::has_status(&error, StatusCode::FORBIDDEN) => None,
            found => found.or_cannot(format!("read the Secret {namespace}/{name}"))?,
        };
        let data = existing.and_then(|secret| secret.data).unwrap_or_default();
        let pem = |key: &str| {
            data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0)).unwrap_or_default()
        };
        ensure!(
            !differs(&pem("ca.crt")),
            "the Secret {namespace}/{name} is from another CA, which agents trust; sign with that one, or delete the Secret first"
        );
        args.keeps_the_names_of(&pem("tls.crt"))?;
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
        let data = contents.map(|(key, text)| (key.into(), ByteString(text.clone().into_bytes())));
        let secret = Secret {
            metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
            type_: Some("kubernetes.io/tls".into()),
            data: Some(data.into()),
            ..Default::default()
        };
        let secrets = args.secrets_in(namespace).await?;
        let written = match secrets.create(&PostParams::default(), &secret).await {
            Err(error) if client::has_status(&error, StatusCode::CONFLICT) => {
                secrets.patch(name, &PatchParams::default(), &Patch::Merge(&secret)).await
            }
            created => created,
        };
        written.or_cannot(format!("write the Secret {namespace}/{name}"))?;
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
    async fn secrets_in(&self, namespace: &str) -> Result<Api<Secret>> {
        Ok(Api::namespaced(client::of_kubeconfig(&self.cluster).await?, namespace))
    }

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
        let key = KeyPair::generate()?;
        let request = CertificateSigningRequest {
            metadata: ObjectMeta {
                generate_name: Some("kube-levee-".into()),
                ..Default::default()
            },
            spec: CertificateSigningRequestSpec {
                signer_name: signer.into(),
                request: ByteString(params.serialize_request(&key)?.pem()?.into_bytes()),
                usages: Some(vec!["digital signature".into(), "server auth".into()]),
                expiration_seconds: Some(self.duration.as_secs().try_into().unwrap_or(i32::MAX)),
                ..Default::default()
            },
            status: None,
        };
        let requests = Api::all(client::of_kubeconfig(&self.cluster).await?);
        let created = requests.create(&PostParams::default(), &request).await;
        let name = created.or_cannot("request a certificate")?.name_any();
        if self.approve {
            let approved =
                json!({ "type": "Approved", "status": "True", "reason": "KubeLeveeCerts" });
            let approval = Patch::Merge(json!({ "status": { "conditions": [approved] } }));
            let patched = requests.patch_approval(&name, &PatchParams::default(), &approval).await;
            patched.or_cannot(format!("approve {name}"))?;
        } else {
            eprintln!("Waiting for approval: kubectl certificate approve {name}");
        }
        let signed = until_signed(&requests, &name);
        let certificate = timeout(self.timeout, signed).await;
        let certificate = certificate.with_context(|| {
            format!("nothing signed {name}; is it approved, and does this cluster run {signer}?")
        })??;
        Ok(Issued { certificate, key: key.serialize_pem() })
    }
}

/// Returns the certificate.
async fn until_signed(requests: &Api<CertificateSigningRequest>, name: &str) -> Result<String> {
    loop {
        let request = requests.get(name).await.or_cannot(format!("read the request {name}"))?;
        let status = request.status.unwrap_or_default();
        if let Some(certificate) = status.certificate {
            return Ok(String::from_utf8(certificate.0)?);
        }
        let mut conditions = status.conditions.into_iter().flatten();
        if let Some(end) = conditions.find(|one| matches!(&*one.type_, "Denied" | "Failed")) {
            bail!(
                "the request {name} is {:?}: {:?}; choose another --signer, or use --ca-cert",
                end.type_,
                end.message.unwrap_or_default()
            );
        }
        sleep(Duration::from_millis(250)).await;
    }
}
