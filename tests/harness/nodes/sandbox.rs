//! Namespaces in which a cluster can run as root, and change nothing of this machine's.
//!
//! Its user namespace has no rights over the machine's devices, modules or network. Its cgroups are
//! made read-only before that namespace is entered, so nothing inside can undo it.

use std::{
    ffi::OsStr,
    fs,
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    process::Command,
    thread,
    time::Duration,
};

use tokio::sync::oneshot;

use crate::harness::{Process, Scratch, faulty_link::FaultyLink, process::output_of, until};

pub struct Sandbox(Process);

/// A port on our loopback that leads to an address inside, until this is dropped.
pub struct Tunnel {
    pub address: SocketAddr,
    _open: oneshot::Sender<()>,
}

impl Sandbox {
    pub async fn start(folder: &Scratch) -> Self {
        let script = r#"
            findmnt --list --noheadings --output TARGET --types cgroup,cgroup2 | xargs -rn1 mount -o remount,bind,ro
            exec unshare --user --mount --net --uts --ipc sh -c 'echo entered; exec sleep 3600'"#;
        let mut holder = Command::new("unshare");
        let mut holder = Process::spawn(
            holder.args(["--mount", "sh", "-ec", script]),
            folder.path("sandbox.log").into(),
        );
        until("the namespaces are made", async || {
            holder.assert_running();
            holder.log().contains("entered")
        })
        .await;
        for ids in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{}/{ids}", holder.id()), "0 0 65536").unwrap();
        }
        Self(holder)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command
            .args([
                "--target",
                &self.id().to_string(),
                "--user",
                "--mount",
                "--net",
                "--uts",
                "--ipc",
            ])
            .arg(program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    pub async fn shell(&self, script: &str) -> String {
        let mut shell = self.command("sh");
        shell.args(["-ec", script]);
        output_of(shell).await
    }

    pub fn tunnel(&self, to: SocketAddr) -> Tunnel {
        let (listener, network) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            fs::File::open(format!("/proc/{}/ns/net", self.id())).unwrap(),
        );
        let (address, (open, closed)) = (listener.local_addr().unwrap(), oneshot::channel());
        listener.set_nonblocking(true).unwrap();
        // A socket stays in the network that it was made in, and this thread makes its own inside.
        thread::spawn(move || {
            rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
                async {
                    let _link = FaultyLink::on(listener.try_into().unwrap(), &[to], Duration::ZERO);
                    drop(closed.await);
                },
            );
        });
        Tunnel { address, _open: open }
    }
}
