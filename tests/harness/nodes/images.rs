//! Container images, made from programs on this machine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

use crate::harness::{Scratch, process::output_of, unique};

pub struct Image {
    pub names: Vec<String>,
    /// A folder that the image's root starts as.
    pub base: Option<PathBuf>,
    /// Each goes into `/usr/local/bin`, and brings its libraries.
    pub programs: Vec<PathBuf>,
    pub entrypoint: &'static [&'static str],
}

impl Image {
    /// Returns the path of an archive for `ctr images import`.
    pub async fn build(&self, folder: &Scratch) -> String {
        let work = unique("image");
        let manifest =
            json!([{ "RepoTags": self.names, "Config": "config.json", "Layers": ["layer.tar"] }]);
        folder.write(&format!("{work}/manifest.json"), manifest.to_string());
        let shell = async |script: &str| {
            let mut shell = Command::new("sh");
            shell.current_dir(folder.path(&work));
            shell.env("BASE", self.base.as_deref().unwrap_or(Path::new("")));
            shell.args(["-ec", script, "sh"]).args(&self.programs);
            output_of(shell).await
        };
        shell(
            r#"test -z "$BASE" || cp -a "$BASE" root
               install -D -t root/usr/local/bin "$@"
               # Go programs need the loader, though ldd names it only for the others.
               for program in /bin/sh "$@"; do ldd "$program" || true; done | grep -o '/[^ ]*' | sort -u | xargs -r cp --parents -L -t root
               tar -cf layer.tar -C root . && rm -r root"#,
        )
        .await;
        let layer = fs::read(folder.path(&format!("{work}/layer.tar"))).unwrap();
        let hash = digest(&SHA256, &layer);
        let hash = String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")));
        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": { "Entrypoint": self.entrypoint, "Env": ["PATH=/usr/local/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{hash}")] },
        });
        folder.write(&format!("{work}/config.json"), config.to_string());
        shell("tar -cf image.tar manifest.json config.json layer.tar && rm layer.tar").await;
        folder.path(&format!("{work}/image.tar"))
    }
}
