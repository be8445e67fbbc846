//! Whom the relay may connect to, how it knows them, and how agents know it.

use std::{io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, client::Resumption, pki_types::ServerName,
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::Settings;
use crate::{
    tls::{
        files::{self, FileDigests},
        plain_server,
        relay_link::REPLICA_NAME,
    },
    upstream::{
        Target,
        directory::{Directory, Replica},
    },
};

/// On a network that drops our packets, the next peer must be tried soon.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub type Upstream = TlsStream<TcpStream>;

/// The relay's files, as they were at one moment.
pub struct Peers {
    pub replicas: Vec<Replica>,
    pub apiservers: Vec<Target>,
    departed: Vec<SocketAddr>,
    pub serving: ServerConfig,
    pub files_read: FileDigests,
    /// Each trusts only its own CA, so that neither kind of peer can pose as the other.
    to_replicas: ClientConfig,
    to_apiservers: ClientConfig,
}

impl Peers {
    pub fn load(settings: &Settings) -> Result<Self> {
        let [endpoints, replica_ca, cluster_ca] =
            [Directory::ENDPOINTS, Directory::REPLICA_CA, Directory::CLUSTER_CA]
                .map(|name| settings.directory.join(name));
        let [certificate, key] = ["tls.crt", "tls.key"].map(|name| settings.tls_dir.join(name));
        let mut files_read = FileDigests::default();
        [&endpoints, &replica_ca, &cluster_ca, &certificate, &key]
            .into_iter()
            .for_each(|path| files_read.add(path));
        let directory = Directory::read(&endpoints)?;
        Ok(Self {
            apiservers: directory.targets()?,
            replicas: directory.replicas,
            departed: directory.departed,
            serving: plain_server(files::read_key_pair(&certificate, &key)?)?,
            to_replicas: trusting(&replica_ca)?,
            to_apiservers: trusting(&cluster_ca)?,
            files_read,
        })
    }

    /// In random order, with those that have left their Service last.
    pub fn apiservers_to_try(&self) -> Vec<&Target> {
        let mut targets = Vec::from_iter(&self.apiservers);
        fastrand::shuffle(&mut targets);
        targets.sort_by_key(|target| target.address.is_some_and(|at| self.departed.contains(&at)));
        targets
    }

    pub async fn connect_to_replica(
        &self,
        replica: &Replica,
        protocols: &[Vec<u8>],
    ) -> io::Result<Upstream> {
        connect(TcpStream::connect(replica.address), REPLICA_NAME, &self.to_replicas, protocols)
            .await
    }

    pub async fn connect_to_apiserver(
        &self,
        target: &Target,
        protocols: &[Vec<u8>],
    ) -> io::Result<Upstream> {
        let tcp = async {
            match target.address {
                Some(address) => TcpStream::connect(address).await,
                None => TcpStream::connect(target.host_and_port()).await,
            }
        };
        connect(tcp, target.host_and_port().0, &self.to_apiservers, protocols).await
    }
}

fn trusting(authorities: &Path) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(files::read_certificates(authorities)?);
    let builder = ClientConfig::builder_with_provider(files::provider())
        .with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// A peer that accepts the connection is there, so a busy one gets longer for its handshake.
async fn connect(
    tcp: impl Future<Output = io::Result<TcpStream>>,
    name: &str,
    config: &ClientConfig,
    protocols: &[Vec<u8>],
) -> io::Result<Upstream> {
    let (name, mut config) =
        (ServerName::try_from(name.to_owned()).map_err(io::Error::other)?, config.clone());
    config.alpn_protocols = protocols.into();
    let tcp = timeout(CONNECT_TIMEOUT, tcp).await??;
    tcp.set_nodelay(true)?;
    timeout(2 * CONNECT_TIMEOUT, TlsConnector::from(Arc::new(config)).connect(name, tcp)).await?
}
