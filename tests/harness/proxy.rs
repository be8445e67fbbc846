//! The `kube-levee` program, as users run it.

use std::{io::Write, net::SocketAddr, process::Command};

use serde_json::Value;
use tokio::{io::AsyncReadExt, net::TcpStream};

use super::{
    Client, ControlPlane, PATIENCE, Process, Scratch, eventually,
    fixtures::{Account, PROXIES},
    sum_metric, until,
};

/// `LEVEE_TEST_PROGRAM` names an installed copy to test instead.
pub fn program() -> String {
    std::env::var("LEVEE_TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_kube-levee").into())
}

/// The program, with none of our own settings or kubeconfigs in reach.
pub fn command(home: &Scratch) -> Command {
    isolated(Command::new(program()), home)
}

/// The same, in a mount namespace of its own where `source` stands in for `target`.
pub fn command_with_mount(home: &Scratch, source: &str, target: &str) -> Command {
    let mut command = isolated(unshare(), home);
    command.args([
        "sh",
        "-c",
        r#"mount --bind "$0" "$1" && shift && exec "$@""#,
        source,
        target,
        &program(),
    ]);
    command
}

/// If not, `what` is reported as skipped.
pub fn can_mount(what: &str) -> bool {
    let can = unshare().arg("true").status().is_ok_and(|status| status.success());
    if !can {
        super::skip(what, "it needs a mount namespace");
    }
    can
}

fn unshare() -> Command {
    let mut unshare = Command::new("unshare");
    unshare
        .arg("--mount")
        .args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    unshare
}

fn isolated(mut command: Command, home: &Scratch) -> Command {
    command
        .current_dir(home.root())
        .env_clear()
        .env("HOME", home.root())
        .env("PATH", std::env::var_os("PATH").unwrap());
    command
}

pub struct Proxy {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    /// The user that it runs as.
    pub user: String,
    pub process: Process,
    pub folder: Scratch,
    ca: String,
}

/// A proxy that has yet to start.
pub struct Setup {
    pub account: Account,
    pub command: Command,
    pub folder: Scratch,
    ca: String,
}

impl ControlPlane {
    /// A ready proxy with an account of its own and a certificate from the cluster's CA.
    pub async fn proxy(&self, flags: &str) -> Proxy {
        self.setup(self.account_in(PROXIES).await).start(flags).await.ready().await
    }

    /// The same, with one rule that gives every caller `effects`, which are YAML.
    pub async fn proxy_with_rule(&self, effects: &str, flags: &str) -> Proxy {
        let setup = self.setup(self.account_in(PROXIES).await);
        let config = setup.folder.write("rule.yaml", rule_for_everybody(effects));
        setup.start(&format!("--config {config} {flags}")).await.ready().await
    }

    pub fn setup(&self, account: Account) -> Setup {
        self.setup_of(&program(), account)
    }

    /// The same, for another build of the program.
    pub fn setup_of(&self, program: &str, account: Account) -> Setup {
        let folder = Scratch::new();
        let (certificate, key) = self.ca.server("kube-levee").save(&folder, "tls");
        let mut command = isolated(Command::new(program), &folder);
        // As variables, so that a test's flags can override them.
        command.env(
            "KUBE_LEVEE_KUBECONFIG",
            self.anonymous().token(&account.token).kubeconfig(&folder, "own"),
        );
        command
            .env("KUBE_LEVEE_TLS_CERT_FILE", certificate)
            .env("KUBE_LEVEE_TLS_PRIVATE_KEY_FILE", key);
        // On a busy machine, a debug build can take longer than the default over a crowd of handshakes.
        if cfg!(debug_assertions) {
            command.env("KUBE_LEVEE_HANDSHAKE_TIMEOUT", format!("{}s", PATIENCE.as_secs()));
        }
        command.arg("serve");
        Setup { account, command, folder, ca: self.ca.pem() }
    }
}

impl Setup {
    pub async fn start(mut self, flags: &str) -> Proxy {
        self.command.args(flags.split_whitespace());
        Proxy {
            user: self.account.user(),
            ..Proxy::spawn(self.command, self.folder, &self.ca).await
        }
    }
}

impl Proxy {
    /// Runs a `serve` command on free ports, and waits until it listens.
    pub async fn spawn(mut command: Command, folder: Scratch, ca: &str) -> Self {
        command
            .env("KUBE_LEVEE_LISTEN", "127.0.0.1:0")
            .env("KUBE_LEVEE_ADMIN_LISTEN", "127.0.0.1:0");
        command.env("KUBE_LEVEE_LOG_FORMAT", "json");
        let mut process = Process::spawn(&mut command, folder.path("proxy.log").into());
        let line = eventually("the proxy listens", async || {
            process.assert_running();
            let log = process.log();
            log.lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|line| line["message"] == "serving")
        });
        let line = line.await;
        let [address, admin_address] =
            ["listen", "admin"].map(|key| line[key].as_str().unwrap().parse().unwrap());
        Self { address, admin_address, user: String::new(), process, folder, ca: ca.into() }
    }

    pub async fn ready(self) -> Self {
        until("the proxy is ready", async || self.admin("/readyz").await.0 == 200).await;
        self
    }

    pub fn anonymous(&self) -> Client {
        Client::new(self.address, &self.ca)
    }

    pub fn client(&self, account: &Account) -> Client {
        self.anonymous().token(&account.token)
    }

    pub async fn admin(&self, path: &str) -> (u16, String) {
        let (status, body) = plain_get(self.admin_address, "localhost", path).await;
        (status, String::from_utf8(body).unwrap())
    }

    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        sum_metric(&self.admin("/metrics").await.1, name, labels)
    }

    pub async fn until_metric(&self, name: &str, labels: &[&str], value: f64) {
        until(&format!("{name} {labels:?} is {value}"), async || {
            self.metric(name, labels).await == value
        })
        .await;
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.admin("/status").await.1).unwrap()
    }

    /// What `kube-levee top` prints for this replica and `others` together.
    pub async fn top(&self, others: &[&Self], flag: &str) -> String {
        let mut top = command(&self.folder);
        let admins = others
            .iter()
            .chain([&self])
            .map(|replica| format!("--admin=http://{}", replica.admin_address));
        top.args(["top", flag, "--rows=100"]).args(admins);
        super::process::output_of(top).await
    }

    /// Null if it has no mirror of that `plural.group`.
    pub async fn mirror(&self, name: &str) -> Value {
        let status = self.status().await;
        status["mirrors"]
            .as_array()
            .unwrap()
            .iter()
            .find(|mirror| mirror["resource"] == name)
            .cloned()
            .unwrap_or_default()
    }

    pub async fn until_mirrored(&self, name: &str, revision: u64) {
        until("the mirror catches up", async || {
            self.mirror(name).await["revision"].as_u64() >= Some(revision)
        })
        .await;
    }
}

pub async fn plain_get(address: SocketAddr, host: &str, path: &str) -> (u16, Vec<u8>) {
    try_plain_get(address, host, path).await.expect("no response")
}

pub async fn try_plain_get(address: SocketAddr, host: &str, path: &str) -> Option<(u16, Vec<u8>)> {
    plain_http(address, &format!("GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n")).await
}

pub async fn plain_http(address: SocketAddr, request: &str) -> Option<(u16, Vec<u8>)> {
    // Nothing is awaited until the request is out: a busy test's next turn can come after the header timeout.
    let mut stream = std::net::TcpStream::connect(address).ok()?;
    stream.write_all(request.as_bytes()).ok()?;
    stream.set_nonblocking(true).unwrap();
    let (mut stream, mut response) = (TcpStream::from_std(stream).unwrap(), Vec::new());
    stream.read_to_end(&mut response).await.ok()?;
    let body = memchr::memmem::find(&response, b"\r\n\r\n")? + 4;
    Some((str::from_utf8(&response[9..12]).unwrap().parse().unwrap(), response.split_off(body)))
}

/// A config file whose one rule has these effects on every user.
pub fn rule_for_everybody(effects: &str) -> String {
    format!("rules: [{{name: r, match: {{users: '*'}}, {effects}}}]")
}
