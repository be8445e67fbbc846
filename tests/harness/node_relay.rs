//! `kube-levee relay` on loopback, with the files that enrolment would publish for it.

use std::{net::SocketAddr, process::Command, time::Duration};

use serde_json::{Value, json};

use super::{ControlPlane, Proxy, Scratch, pki::Ca, proxy::command};

const REPLICA_NAME: &str = "replica.kube-levee.invalid";
const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// Its addresses, metrics and log are read as a proxy's are.
pub struct NodeRelay {
    pub program: Proxy,
}

impl ControlPlane {
    /// A replica that shows relays a certificate for `name` from `ca`, and others its usual one.
    pub async fn replica_as(&self, ca: &Ca, name: &str, flags: &str) -> Proxy {
        let setup = self.setup(self.account_in(super::fixtures::PROXIES).await);
        ca.server_for("replica", &[name], YEAR).save(&setup.folder, "for-relays/tls");
        setup.start(&format!("--relay-tls-dir for-relays {flags}")).await
    }

    pub async fn replica(&self, ca: &Ca, flags: &str) -> Proxy {
        self.replica_as(ca, REPLICA_NAME, flags).await.ready().await
    }
}

impl NodeRelay {
    /// The apiservers are known by the name `localhost`.
    pub async fn start(
        ca: &Ca,
        cluster_ca: &Ca,
        replicas: &[SocketAddr],
        apiservers: &[SocketAddr],
    ) -> Self {
        let folder = Scratch::new();
        publish(&folder, replicas, apiservers, &[]);
        Self::start_as(command(&folder), folder, ca, cluster_ca).await
    }

    /// For a folder that already has its `endpoints.json`.
    pub async fn start_as(mut program: Command, folder: Scratch, ca: &Ca, cluster_ca: &Ca) -> Self {
        ca.server("relay").save(&folder, "tls");
        folder.write("replica-ca.crt", ca.pem());
        folder.write("cluster-ca.crt", cluster_ca.pem());
        program.args("relay --node-name n --directory . --tls-dir . --log-format json".split(' '));
        program.args("--listen 127.0.0.1:0 --admin-listen 127.0.0.1:0".split(' '));
        program.args("--reload-interval 100ms --return-time 100ms".split(' '));
        Self { program: Proxy::spawn(program, folder, &ca.pem()).await }
    }

    pub fn publish(&self, replicas: &[SocketAddr], apiservers: &[SocketAddr]) {
        publish(&self.program.folder, replicas, apiservers, &[]);
    }

    /// No replica, and two apiservers, of which one has left its Service.
    pub fn publish_departure(&self, departed: SocketAddr, present: SocketAddr) {
        publish(&self.program.folder, &[], &[departed, present], &[departed]);
    }
}

fn publish(
    folder: &Scratch,
    replicas: &[SocketAddr],
    apiservers: &[SocketAddr],
    departed: &[SocketAddr],
) {
    let replicas = Value::from_iter(
        replicas.iter().map(|at| json!({ "name": at.to_string(), "address": at })),
    );
    let apiservers = Value::from_iter(
        apiservers.iter().map(|at| json!({ "url": "https://localhost", "address": at })),
    );
    folder.write(
        "endpoints.json",
        json!({ "replicas": replicas, "apiservers": apiservers, "departed": departed }).to_string(),
    );
}
