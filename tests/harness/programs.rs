//! The real programs that tests run.

use std::{
    env,
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Mutex,
};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// An upgrade from the first of these to the second changes the bytes of objects that nobody wrote.
pub const UPGRADE: [&str; 2] = ["1.33.4", "1.34.3"];

#[derive(Clone, Debug)]
pub struct Programs {
    kubernetes: PathBuf,
    pub etcd: PathBuf,
}

impl Programs {
    /// `None` is `LEVEE_TEST_KUBERNETES`, or else the installer's default.
    pub fn find(version: Option<&str>) -> Self {
        let version = version.map(String::from).or(env::var("LEVEE_TEST_KUBERNETES").ok());
        let output = script("install-control-plane", version.as_deref().as_slice());
        let (kubernetes, etcd) = output.split_once('\n').unwrap();
        Self { kubernetes: kubernetes.into(), etcd: etcd.into() }
    }

    pub fn command(&self, name: &str) -> Command {
        Command::new(self.kubernetes.join(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.kubernetes.join(name).exists()
    }

    /// Whether the apiserver can serve streaming lists on this etcd.
    pub fn etcd_is_recent(&self) -> bool {
        let output =
            String::from_utf8(Command::new(&self.etcd).arg("--version").output().unwrap().stdout)
                .unwrap();
        let version = output
            .split_whitespace()
            .nth(2)
            .unwrap()
            .split('.')
            .map(|part| part.parse().unwrap_or(0));
        version.collect::<Vec<u32>>() >= vec![3, 5, 13]
    }
}

/// A program on PATH, or else from a conda-forge package.
pub fn tool(name: &str, package: &str) -> Command {
    Command::new(
        on_path(name).unwrap_or_else(|| {
            PathBuf::from(script("conda-install", &[package, package])).join(name)
        }),
    )
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    let folders =
        env::split_paths(&env::var_os("PATH")?).chain(["/usr/sbin".into()]).collect::<Vec<_>>();
    folders.into_iter().map(|folder| folder.join(name)).find(|path| path.exists())
}

/// Says that something was not tested for want of a program or a right. In CI, that is a failure.
pub fn skip(what: &str, why: &str) {
    assert!(env::var_os("CI").is_none(), "CI may not skip {what}: {why}");
    skip_even_in_ci(what, why);
}

/// Says that something was not tested for a reason that CI cannot remove, such as a feature that this
/// version of Kubernetes lacks. It writes past the capture of test output.
pub fn skip_even_in_ci(what: &str, why: &str) {
    std::io::stderr().write_all(format!("SKIPPED {what}: {why}\n").as_bytes()).unwrap();
}

pub fn script(name: &str, arguments: &[&str]) -> String {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let output = Command::new(format!("{ROOT}/scripts/{name}"))
        .args(arguments)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "scripts/{name} failed");
    String::from_utf8(output.stdout).unwrap().trim().into()
}
