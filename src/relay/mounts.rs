//! The files that the kubelet mounts for the relay, and their replacement while it runs.

use std::sync::Arc;

use anyhow::Result;
use rustls::ServerConfig;
use tokio::sync::watch;
use tracing::{info, warn};
use x509_parser::{certificate::Validity, parse_x509_certificate, time::ASN1Time};

use super::{RelaySettings, complaints::Complaints, peers::Peers, sockets::Sockets};
use crate::{
    file_follower::{FileDigests, FileFollower, FileNews},
    tls::{files, plain_server},
    upstream::directory::Directory,
};

pub struct Mounts {
    settings: RelaySettings,
    pub peers: watch::Sender<Arc<Peers>>,
    pub own: watch::Sender<OwnCertificate>,
    first_read: FileDigests,
    complaints: Complaints,
}

/// What the relay shows to agents.
pub struct OwnCertificate {
    pub config: ServerConfig,
    validity: Validity,
}

/// The files, as they were at one moment.
struct Contents {
    peers: Peers,
    own: OwnCertificate,
}

impl Mounts {
    pub fn load(settings: RelaySettings) -> Result<Self> {
        let mut first_read = FileDigests::default();
        let Contents { peers, own } = Contents::read(&settings, &mut first_read)?;
        Ok(Self {
            settings,
            peers: watch::Sender::new(Arc::new(peers)),
            own: watch::Sender::new(own),
            first_read,
            complaints: Complaints::default(),
        })
    }

    /// Applies each change of the files, for ever. Files that are broken change nothing.
    pub async fn follow(&self) {
        let settings = self.settings.clone();
        let load = move |files_read: &mut FileDigests| Contents::read(&settings, files_read);
        let follower = FileFollower::new(self.settings.reload_interval, load);
        let mut follower = follower.starting_from(self.first_read.clone());
        loop {
            self.complain_of_own_certificate();
            match follower.next_look().await {
                FileNews::Loaded(Contents { peers, own }) => {
                    self.replace_peers(peers);
                    self.own.send_replace(own);
                }
                FileNews::Broken(problem) => {
                    warn!("keeping the old addresses and certificates: {problem}");
                }
                FileNews::Nothing => {}
            }
        }
    }

    fn replace_peers(&self, mut peers: Peers) {
        // No cluster is without an apiserver, so the old addresses are the better guess.
        if peers.apiservers.is_empty() {
            warn!("no apiserver is published, so the old addresses stay in use");
            peers.apiservers = self.peers.borrow().apiservers.clone();
        }
        info!(replicas = peers.replicas.len(), apiservers = peers.apiservers.len(), "reloaded");
        self.peers.send_replace(Arc::new(peers));
    }

    fn complain_of_own_certificate(&self) {
        if let Some(problem) = self.own.borrow().problem()
            && self.complaints.is_due("own certificate")
        {
            warn!("{problem}");
        }
    }
}

impl OwnCertificate {
    /// The agents read the same clock as the relay, so it can tell when they will refuse it.
    pub fn problem(&self) -> Option<String> {
        if self.validity.is_valid() {
            return None;
        }
        let Validity { not_before, not_after } = &self.validity;
        Some(format!(
            "agents refuse the relay's certificate, which is valid from {not_before} to {not_after}, \
             while this node's clock says {}",
            ASN1Time::now()
        ))
    }
}

impl Contents {
    fn read(settings: &RelaySettings, files_read: &mut FileDigests) -> Result<Self> {
        let endpoints = settings.directory.join(Directory::ENDPOINTS);
        let replica_ca = settings.directory.join(Directory::REPLICA_CA);
        let cluster_ca = settings.directory.join(Directory::CLUSTER_CA);
        let certificate = settings.tls_dir.join("tls.crt");
        let key = settings.tls_dir.join("tls.key");
        for path in [&endpoints, &replica_ca, &cluster_ca, &certificate, &key] {
            files_read.add(path);
        }

        let directory = Directory::read(&endpoints)?;
        let peers = Peers {
            apiservers: directory.targets()?,
            replicas: directory.replicas,
            departed: directory.departed,
            dialer: Arc::new(Sockets::new(&replica_ca, &cluster_ca)?),
        };
        let pair = files::read_key_pair(&certificate, &key)?;
        let validity = parse_x509_certificate(pair.end_entity_cert()?)?.1.validity().clone();
        let own = OwnCertificate { config: plain_server(pair)?, validity };
        Ok(Self { peers, own })
    }
}
