//! nginx, as a pass-through peer and as the floor for sending a list.

use std::{io::Write, process::Command};

use kube_levee::bench::Side;

use crate::{
    harness::{Process, Scratch, process::free_address, programs::on_path, until},
    lab::Lab,
};

pub struct Nginx {
    pub side: Side,
    _process: Process,
    _folder: Scratch,
}

impl Nginx {
    /// It passes everything on to the apiserver. `None`, with a message, if it is not installed.
    pub async fn passing(lab: &Lab) -> Option<Self> {
        Self::serving(lab, "/nothing", b"").await
    }

    /// The same, but `path` is a static file, compressed in advance.
    pub async fn serving(lab: &Lab, path: &str, body: &[u8]) -> Option<Self> {
        let Some(program) = on_path("nginx") else {
            println!("SKIPPED the comparison with nginx: it is not installed");
            return None;
        };
        let (folder, address, upstream) = (Scratch::new(), free_address(), lab.plane.address);
        let (certificate, key) = lab.plane.ca.server("nginx").save(&folder, "tls");
        let mut compressed =
            flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        compressed.write_all(body).unwrap();
        folder.write("list.gz", compressed.finish().unwrap());
        let (list, root) = (folder.write("list", body), folder.path(""));
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {root};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid {root}pid; error_log stderr; events {{ worker_connections 8192; }}
            http {{
                access_log off; keepalive_requests 1000000; {temporary}
                upstream apiserver {{ server {upstream}; keepalive 64; keepalive_requests 1000000; }}
                server {{
                    listen {address} ssl http2 backlog=4096;
                    ssl_certificate {certificate}; ssl_certificate_key {key}; ssl_protocols TLSv1.3;
                    location = {path} {{ alias {list}; gzip_static on; }}
                    location / {{ proxy_pass https://apiserver; proxy_http_version 1.1; proxy_set_header Connection ''; }}
                }}
            }}"
        );
        let mut command = Command::new(program);
        command.args(["-e", "stderr", "-c", &folder.write("nginx.conf", config)]);
        let mut process = Process::spawn(&mut command, folder.path("log").into());
        until("nginx listens", async || {
            process.assert_running();
            std::net::TcpStream::connect(address).is_ok()
        })
        .await;
        Some(Self {
            side: lab.side("nginx", address, process.id()),
            _process: process,
            _folder: folder,
        })
    }
}
