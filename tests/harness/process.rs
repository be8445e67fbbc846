//! Processes and folders that do not outlive us, even if we are killed.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use rustix::process::{Pid, Signal, kill_process};

/// Runs `script` when our end of its input closes, which the kernel does however we end.
fn on_our_exit(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Child {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("read -r _; {script}"), "sh"]).arg(argument);
    shell
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .unwrap()
}

pub struct Process {
    child: Child,
    guard: Child,
    log: PathBuf,
}

impl Process {
    /// Its output goes to `log`.
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .process_group(0);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { guard: on_our_exit(r#"kill -9 "$1""#, child.id().to_string()), child, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap().inspect(|_| drop(self.guard.kill()))
    }

    pub fn assert_running(&mut self) {
        if let Some(status) = self.exit_status() {
            panic!("{} ended with {status}:\n{}", self.log.display(), self.log());
        }
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log
                .lines()
                .rev()
                .take(15)
                .map(|line| line.chars().take(300).collect::<String>())
                .collect();
            eprintln!("--- {}", self.log.display());
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
        for child in [&mut self.guard, &mut self.child] {
            drop(child.kill());
            drop(child.wait());
        }
    }
}

pub struct Scratch {
    folder: tempfile::TempDir,
    guard: Child,
}

impl Scratch {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("kube-levee-").tempdir().unwrap();
        Self { guard: on_our_exit(r#"sleep 1; rm -rf "$1""#, folder.path()), folder }
    }

    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> String {
        self.root().join(name).display().to_string()
    }

    /// Replaces a file all at once, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let (path, temporary) = (self.path(name), self.path(&super::unique("writing")));
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&temporary, contents).unwrap();
        fs::rename(temporary, &path).unwrap();
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        drop(self.guard.kill());
        drop(self.guard.wait());
    }
}

/// A free port below the ephemeral range, so that no outgoing connection takes it during a restart.
pub fn free_address() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 10_000
            + (std::process::id() % 100 * 200 + NEXT.fetch_add(1, Ordering::Relaxed)) % 22_000;
        if let Ok(listener) = TcpListener::bind((Ipv4Addr::LOCALHOST, port as u16)) {
            return listener.local_addr().unwrap();
        }
    }
}

/// Runs a command to its end. Returns whether it succeeded, and all that it printed.
pub async fn run(command: Command) -> (bool, String) {
    let output = finish(command).await;
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

/// The standard output of a command that must succeed.
pub async fn output_of(command: Command) -> String {
    let output = finish(command).await;
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

async fn finish(command: Command) -> std::process::Output {
    let mut command = tokio::process::Command::from(command);
    let output = tokio::time::timeout(
        2 * super::PATIENCE,
        command.stdin(Stdio::null()).kill_on_drop(true).output(),
    );
    output.await.expect("the command did not end").unwrap()
}
