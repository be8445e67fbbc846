//! `kube-levee certs`: a serving certificate that agents trust.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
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
use rcgen::DnType;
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
    let issuer = args.issuer()?;
    let ca = match &issuer {
        CertificateIssuer::Authority(authority) => authority.pem.clone(),
        CertificateIssuer::Signer(_) => args.cluster_ca()?,
    };
    // The destinations are checked first, so that nobody approves a certificate that cannot be saved.
    if let Some(folder) = &args.output {
        args.check_folder(folder, &ca)?;
    }
    if let Some((namespace, name)) = &args.secret {
        args.check_secret(namespace, name, &ca).await?;
    }
    let issued = match &issuer {
        CertificateIssuer::Authority(authority) => authority.issue(&args.name, args.duration)?,
        CertificateIssuer::Signer(signer) => args.request(signer).await?,
    };
    if let Some(folder) = &args.output {
        write_folder(folder, &ca, &issued)?;
        eprintln!("Wrote tls.crt, tls.key and ca.crt in {}.", folder.display());
    }
    if let Some((namespace, name)) = &args.secret {
        args.write_secret(namespace, name, &ca, &issued).await?;
        eprintln!("Wrote the Secret {namespace}/{name}.");
    }
    let end = files::parse_certificates(&issued.certificate)?.first().and_then(pki::not_after);
    eprintln!(
        "It ends in {} days. Run this again before then; the proxy picks up the new one.",
        pki::days_until(end)
    );
    Ok(())
}

enum CertificateIssuer {
    /// A CA whose key we have.
    Authority(Box<Authority>),
    /// One of the cluster's signers, by its name.
    Signer(String),
}

impl Args {
    fn issuer(&self) -> Result<CertificateIssuer> {
        if let Some(signer) = &self.signer {
            return Ok(CertificateIssuer::Signer(signer.clone()));
        }
        let authority = if let (Some(certificate), Some(key)) = (&self.ca_cert, &self.ca_key) {
            Authority::load(certificate, key)?
        } else if let Some(folder) = &self.state_dir {
            Authority::keep(folder)?
        } else {
            Authority::keep(&pki::default_state_dir()?)?
        };
        Ok(CertificateIssuer::Authority(Box::new(authority)))
    }

    /// The CA that the kubeconfig trusts, in PEM.
    fn cluster_ca(&self) -> Result<String> {
        let roots = self.cluster.load()?.config.root_cert.unwrap_or_default();
        Ok(pki::to_pem(&Vec::from_iter(roots.into_iter().map(Into::into))))
    }

    fn check_folder(&self, folder: &Path, ca: &str) -> Result<()> {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        if let Ok(old_ca) = files::read_text(&folder.join("ca.crt")) {
            ensure!(
                !is_another_ca(&old_ca, ca),
                "{} holds another CA's ca.crt; choose another --output",
                folder.display()
            );
        }
        let old_certificate = files::read_text(&folder.join("tls.crt")).unwrap_or_default();
        self.keeps_the_names_of(&old_certificate)
    }

    async fn check_secret(&self, namespace: &str, name: &str, ca: &str) -> Result<()> {
        let secrets = self.secrets_in(namespace).await?;
        let existing = match secrets.get_opt(name).await {
            // Whoever may create the Secret need not also have the right to read it.
            Err(error) if client::has_status(&error, StatusCode::FORBIDDEN) => None,
            found => found.or_cannot(format!("read the Secret {namespace}/{name}"))?,
        };
        let data = existing.and_then(|secret| secret.data).unwrap_or_default();
        let pem = |key: &str| {
            data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0)).unwrap_or_default()
        };
        ensure!(
            !is_another_ca(&pem("ca.crt"), ca),
            "the Secret {namespace}/{name} is from another CA, which agents trust; sign with that one, or delete the Secret first"
        );
        self.keeps_the_names_of(&pem("tls.crt"))
    }

    async fn write_secret(
        &self,
        namespace: &str,
        name: &str,
        ca: &str,
        issued: &Issued,
    ) -> Result<()> {
        let contents = [("ca.crt", ca), ("tls.key", &issued.key), ("tls.crt", &issued.certificate)];
        let data = contents.map(|(key, text)| (key.into(), ByteString(text.into())));
        let secret = Secret {
            metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
            type_: Some("kubernetes.io/tls".into()),
            data: Some(data.into()),
            ..Default::default()
        };
        let secrets = self.secrets_in(namespace).await?;
        let written = match secrets.create(&PostParams::default(), &secret).await {
            Err(error) if client::has_status(&error, StatusCode::CONFLICT) => {
                secrets.patch(name, &PatchParams::default(), &Patch::Merge(&secret)).await
            }
            created => created,
        };
        written.or_cannot(format!("write the Secret {namespace}/{name}"))?;
        Ok(())
    }

    async fn secrets_in(&self, namespace: &str) -> Result<Api<Secret>> {
        Ok(Api::namespaced(client::of_kubeconfig(&self.cluster).await?, namespace))
    }

    /// Agents that use a name which the new certificate lacks would be cut off.
    fn keeps_the_names_of(&self, old: &str) -> Result<()> {
        let old = files::parse_certificates(old).unwrap_or_default();
        let mut lost = old.first().map(pki::names_in).unwrap_or_default();
        lost.retain(|old| !self.name.iter().any(|new| canonical(new) == canonical(old)));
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
        let key = pki::new_serving_key()?;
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

/// Whether `old` holds certificates, and `new` has none of them.
fn is_another_ca(old: &str, new: &str) -> bool {
    let Ok(old) = files::parse_certificates(old) else { return false };
    let new = files::parse_certificates(new).unwrap_or_default();
    !old.iter().any(|certificate| new.contains(certificate))
}

/// One spelling for each name or address.
fn canonical(name: &str) -> String {
    match name.parse::<IpAddr>() {
        Ok(address) => address.to_string(),
        Err(_) => name.to_lowercase(),
    }
}

fn write_folder(folder: &Path, ca: &str, issued: &Issued) -> Result<()> {
    // A ca.crt that is there already may hold further CAs, which agents need too.
    let ca_file = folder.join("ca.crt");
    if !ca_file.exists() {
        files::write_private(&ca_file, ca)?;
    }
    files::write_private(&folder.join("tls.key"), &issued.key)?;
    files::write_private(&folder.join("tls.crt"), &issued.certificate)?;
    Ok(())
}

/// Waits until the request is signed, and returns the certificate.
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
